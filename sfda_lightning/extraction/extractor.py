"""Run several models on the same samples, and cache their outputs."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from rich.markup import escape
from rich.progress import Progress

from sfda_lightning.backbones import Backbone
from sfda_lightning.backbones.determinism import check_features_are_deterministic, get_rng_states
from sfda_lightning.choices import Precision
from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.modality import Preprocessor
from sfda_lightning.extraction.cache import CODE_DIGEST, Cache, compute_model_fingerprint
from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.extraction.forward import (
    ForwardPass,
    Outputs,
    compute_pretrained_head_softmax,
    find_layers_to_hook,
    select_forward_dtype,
)
from sfda_lightning.extraction.request import (
    FEATURES,
    SOURCE_PROBABILITIES,
    ExtractionRequest,
    ExtractionResult,
)
from sfda_lightning.extraction.runner import InferenceResult, concatenate_outputs, run_inference
from sfda_lightning.extraction.sample_index import SampleIndex
from sfda_lightning.extraction.sample_store import SampleStore
from sfda_lightning.runtime.hashing import hash_values

_MAX_RESIDENT_PARAMETERS = 250_000_000  # further models are loaded again when they are run


class _RequestState:
    """One request's model, and the outputs that have been computed for it."""

    def __init__(self, request: ExtractionRequest) -> None:
        """Load the model, and check that it can give the requested outputs."""
        backbone = request.load_backbone()
        find_layers_to_hook(backbone, request.layer_outputs)
        needs_head = SOURCE_PROBABILITIES in request.outputs
        if needs_head and backbone.source_head is None:
            raise ValueError(
                f"`measure` needs the model's pretrained linear classifier, which {request.name} "
                "lacks. Use a measure that reads features, such as nleep."
            )
        self.backbone: Backbone | None = backbone  # None while it is not resident
        self.fingerprint = compute_model_fingerprint(backbone, request.is_loaded_by_name)
        self.preprocessor = backbone.preprocessing
        self.has_builtin_preprocessing = backbone.has_builtin_preprocessing
        self.parameter_count = backbone.parameter_count
        self.source_head = backbone.source_head if needs_head else None
        self.cache_key: str | None = None  # stays None if the model has no fingerprint
        self.has_fallen_back = False  # from half precision to float32
        self.outputs: Outputs = {}
        self.samples_per_second = 0.0

    @property
    def extracted_sample_count(self) -> int:
        return len(self.outputs[FEATURES]) if self.outputs else 0


class Extractor:
    """Call ``load_models_and_decode_samples`` once, ``extract_model_outputs``, then ``close``.

    Each process runs its shard of the samples, and every process gets the complete results.

    Attributes:
        index: The samples. Results follow its ``order``.
        failures: The models that could not be loaded or run.
    """

    def __init__(
        self,
        training: LabeledDataset,
        cache: Cache,
        device: torch.device,
        progress: Progress,
        validation: LabeledDataset | None = None,
        precision: Precision = "auto",
    ) -> None:
        self.index = SampleIndex(training, validation, cache, progress)
        self.cache = cache
        self.collectives = cache.collectives
        self.device = device
        self.progress = progress
        self.precision = precision
        self.failures: list[ModelFailure] = []
        self._states: dict[ExtractionRequest, _RequestState] = {}

    def load_models_and_decode_samples(
        self, requests: list[ExtractionRequest], seed: int, drop_near_duplicates: bool = False
    ) -> list[ExtractionRequest]:
        """Load the models, decode the samples that they need, and return the valid requests."""
        _increase_malloc_mmap_threshold()
        task = self.progress.add_task("Loading models", total=len(requests))
        parameter_budget = _MAX_RESIDENT_PARAMETERS

        def load_model(request: ExtractionRequest) -> None:
            nonlocal parameter_budget
            self.progress.advance(task)
            state = self.collectives.run_and_sync_errors_across_ranks(
                partial(_RequestState, request)
            )
            self._states[request] = state
            parameter_budget -= state.parameter_count
            if parameter_budget < 0:
                state.backbone = None

        requests = self.run_per_model_and_record_failures(requests, load_model)
        self.index.scan_and_order_samples(
            self._get_preprocessors(requests), seed, drop_near_duplicates
        )
        requests = self.run_per_model_and_record_failures(requests, self._load_cached_model_outputs)
        incomplete = [
            request
            for request in requests
            if self._states[request].extracted_sample_count < len(self.index.order)
        ]
        if not self.index.decode_samples_into_stores(self._get_preprocessors(incomplete)):
            # A sample that was readable no longer is, so the cached scan is stale.
            preprocessors = self._get_preprocessors(requests)
            self.index.scan_and_order_samples(
                preprocessors, seed, drop_near_duplicates, use_cache=False
            )
            requests = self.run_per_model_and_record_failures(
                requests, self._load_cached_model_outputs
            )
        return requests

    def extract_model_outputs(
        self, request: ExtractionRequest, sample_count: int | None = None
    ) -> ExtractionResult:
        """Return the outputs for the first ``sample_count`` of ``index.order``, or for all.

        Only the samples that neither the cache nor an earlier call covered are run.
        """
        state = self._states[request]
        missing = self.index.order[state.extracted_sample_count : sample_count]
        if missing:
            self._extract_and_cache_outputs(request, missing)
        if sample_count is None or sample_count >= len(self.index.order):
            state.backbone = None
        outputs = {name: values[:sample_count] for name, values in state.outputs.items()}
        if state.source_head is not None:
            probabilities = compute_pretrained_head_softmax(state.source_head, outputs[FEATURES])
            outputs[SOURCE_PROBABILITIES] = probabilities
        return ExtractionResult(outputs, state.parameter_count, state.samples_per_second)

    def get_or_compute_cached_value(
        self, request: ExtractionRequest, compute: Callable[[], Any], *key_parts: Any
    ) -> Any:
        """Compute on rank 0 a JSON value that depends only on the model, samples and key parts."""
        state = self._states[request]
        if state.cache_key is None:
            return self.collectives.run_on_rank_zero_and_broadcast(compute)
        digests = self._list_sample_digests()
        key = hash_values(CODE_DIGEST, state.cache_key, digests, state.has_fallen_back, *key_parts)
        entry = self.cache.read_cache_entry(key)
        if entry is not None:
            return entry[0]["value"]
        value = self.collectives.run_on_rank_zero_and_broadcast(compute)
        self.cache.write_cache_entry(key, {"value": value})
        return value

    def get_or_fill_sample_store(
        self, request: ExtractionRequest, required: list[int]
    ) -> SampleStore:
        """Return the model's transformed samples, with all ``required`` ones on this process."""
        return self.index.get_or_fill_sample_store(self._states[request].preprocessor, required)

    def get_inference_dtype(self, request: ExtractionRequest) -> torch.dtype:
        """Return the precision in which the model is to run."""
        state = self._states[request]
        if state.has_fallen_back:
            return torch.float32
        return select_forward_dtype(self.precision, self.device, state.has_builtin_preprocessing)

    def run_per_model_and_record_failures(
        self, requests: Iterable[ExtractionRequest], step: Callable[[ExtractionRequest], object]
    ) -> list[ExtractionRequest]:
        """Return the requests on which ``step`` succeeds, and add the rest to ``failures``."""
        succeeded = []
        for request in requests:
            try:
                step(request)
            except Exception as error:
                self.failures.append(ModelFailure.from_error(request.name, error))
                self.free_model_and_outputs(request)
            else:
                succeeded.append(request)
        return succeeded

    def free_model_and_outputs(self, request: ExtractionRequest) -> None:
        """Free a request's model and outputs. It cannot be extracted again."""
        self._states.pop(request, None)

    def close(self) -> None:
        self.index.close()

    def _get_preprocessors(self, requests: list[ExtractionRequest]) -> list[Preprocessor]:
        return [self._states[request].preprocessor for request in requests]

    def _list_sample_digests(self) -> list[str]:
        return [self.index.decoding.digests[index] for index in self.index.order]

    def _load_cached_model_outputs(self, request: ExtractionRequest) -> None:
        """Compute the request's cache key, and load the prefix of ``order`` that it holds.

        The key depends neither on which training samples ``order`` keeps nor on the validation
        samples, so that all measures share an entry.
        """
        state = self._states[request]
        state.outputs = {}
        state.has_fallen_back = False
        if state.fingerprint is None:
            return
        is_cuda = self.device.type == "cuda"
        key = hash_values(
            state.fingerprint,
            request.layer_outputs,
            torch.cuda.get_device_name(self.device) if is_cuda else self.device.type,
            self.get_inference_dtype(request),
            self.index.training_digests,
            self.index.dataset.modality.get_cache_key(),
        )
        state.cache_key = self.collectives.all_gather_object(key)[0]
        entry = self.cache.read_cache_entry(state.cache_key)
        if entry is None:
            return
        metadata, outputs = entry
        row_by_digest = {value: row for row, value in enumerate(metadata["digests"])}
        cached_digests = takewhile(row_by_digest.__contains__, self._list_sample_digests())
        rows = [row_by_digest[value] for value in cached_digests]
        if rows:
            state.outputs = {name: values[rows] for name, values in outputs.items()}
            state.samples_per_second = metadata["samples_per_second"]
            state.has_fallen_back = metadata["has_fallen_back"]

    def _extract_and_cache_outputs(self, request: ExtractionRequest, indices: list[int]) -> None:
        """Run the model on ``indices``, append the outputs to its state, and cache them."""
        state = self._states[request]
        dtype = self.get_inference_dtype(request)
        local_result = self.collectives.run_and_sync_errors_across_ranks(
            partial(self._run_inference_on_local_shard, request, indices)
        )
        results = self.collectives.all_gather_object(local_result)
        results = [result for result in results if result.indices]
        dtypes = {result.dtype for result in results}
        state.has_fallen_back |= dtypes != {dtype}
        if state.outputs:
            dtypes.add(dtype)
        if len(dtypes) > 1:
            # Recompute every row in float32, so that all rounds and processes share one dtype.
            indices = self.index.order[: state.extracted_sample_count] + indices
            state.outputs = {}
            self._extract_and_cache_outputs(request, indices)
            return

        gathered_indices = [index for result in results for index in result.indices]
        row_by_index = {index: row for row, index in enumerate(gathered_indices)}
        rows = [row_by_index[index] for index in indices]
        outputs = concatenate_outputs([result.outputs for result in results])
        outputs = {name: values[rows] for name, values in outputs.items()}
        state.outputs = concatenate_outputs([state.outputs, outputs]) if state.outputs else outputs
        state.samples_per_second = 1 / max(result.seconds_per_sample for result in results)
        if state.cache_key is not None:
            metadata = {
                "samples_per_second": state.samples_per_second,
                "digests": self._list_sample_digests()[: state.extracted_sample_count],
                "has_fallen_back": state.has_fallen_back,
            }
            self.cache.write_cache_entry(state.cache_key, metadata, state.outputs)

    def _run_inference_on_local_shard(
        self, request: ExtractionRequest, indices: list[int]
    ) -> InferenceResult:
        state = self._states[request]
        store = self.index.get_or_fill_sample_store(state.preprocessor)
        shard = store.sort_indices_by_sample_size(self.index.select_indices_for_this_rank(indices))
        backbone = request.load_backbone() if state.backbone is None else state.backbone
        rng_states = get_rng_states(self.device)
        task = self.progress.add_task(escape(request.name), total=len(shard))
        try:
            result = run_inference(
                ForwardPass(backbone, self.device, request.layer_outputs),
                store,
                shard,
                self.get_inference_dtype(request),
                partial(self.progress.advance, task),
                is_dtype_checked=state.extracted_sample_count > 0,
            )
        finally:
            self.progress.remove_task(task)
        # A named model was checked when it was loaded.
        if shard and not request.is_loaded_by_name and get_rng_states(self.device) != rng_states:
            samples = list(store.read_samples(shard[:2]).values())
            check_features_are_deterministic(backbone, state.preprocessor.collate_batch(samples))
        return result


def _increase_malloc_mmap_threshold() -> None:
    """Free one block of nearly 32 MiB, after which glibc reuses smaller blocks.

    Otherwise it maps each decoded sample and feature map afresh, at the cost of page faults.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
