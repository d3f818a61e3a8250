"""Samples decoded on demand, for a single pass of one model."""

from collections.abc import Sequence

from torch import Tensor

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.decoding import DecodingReport, visit_samples_collecting_errors
from sfda_lightning.data.modality import Preprocessor


class SampleDecoder:
    """A ``SampleReader`` that stores nothing, and omits the samples that it cannot decode.

    Attributes:
        report: The errors and, with ``computes_digests``, the digests and signatures.
    """

    def __init__(
        self, dataset: LabeledDataset, preprocessor: Preprocessor, computes_digests: bool
    ) -> None:
        self.dataset = dataset
        self.preprocessor = preprocessor
        self.computes_digests = computes_digests
        self.is_thread_safe = dataset.has_files and preprocessor.is_thread_safe
        self.report = DecodingReport()

    def read_samples(self, indices: Sequence[int]) -> dict[int, Tensor]:
        samples = {}

        def decode_and_transform_sample(index: int) -> None:
            sample = self.dataset.decode_sample(index)
            if self.computes_digests:
                self.report.record_digest_and_signature(self.dataset, index, sample)
            samples[index] = self.preprocessor.transform_sample(sample)
            self.report.errors.pop(index, None)

        # The runner may read a sample twice, and the report must describe the last read.
        errors = visit_samples_collecting_errors(
            self.dataset, indices, decode_and_transform_sample, self.is_thread_safe
        )
        self.report.errors.update(errors)
        for index in errors:
            self.report.digests.pop(index, None)
            self.report.signatures.pop(index, None)
        return {index: samples[index] for index in indices if index in samples}
