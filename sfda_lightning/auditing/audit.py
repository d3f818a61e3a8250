"""Read every split once, and collect the findings."""

import os
from contextlib import closing
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.auditing.findings import collect_duplicate_findings, collect_label_findings
from sfda_lightning.auditing.memory import check_audit_fits_in_memory
from sfda_lightning.auditing.result import Audit
from sfda_lightning.backbones import ModelOptions
from sfda_lightning.choices import AUDIT_MODEL, Crop, Precision, Task, check_choice
from sfda_lightning.data import Data, DataOptions, LabeledDataset
from sfda_lightning.data.duplicates import merge_user_and_duplicate_groups
from sfda_lightning.data.reading import read_splits
from sfda_lightning.data.summary import print_splits_description, summarize_splits_as_dict
from sfda_lightning.extraction.cache import Cache, resolve_cache_directory
from sfda_lightning.extraction.extractor import Extractor
from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.extraction.model_list import Models, build_extraction_requests
from sfda_lightning.extraction.processes import launch_job_on_devices
from sfda_lightning.extraction.progress import create_progress_bar
from sfda_lightning.extraction.request import FEATURES, STAGES
from sfda_lightning.functional import UnscorableError
from sfda_lightning.probing.probes import score_multi_stage_features
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.runtime.collectives import Collectives

_MAX_SAMPLE_COUNT = 1_000_000


def audit(
    data: Data,
    models: Models = AUDIT_MODEL,
    *,
    image_size: int | None = None,
    crop: Crop | None = None,
    label: str | None = None,
    task: Task | None = None,
    images: str | os.PathLike | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    unlabelled: str | None = None,
    cache: bool | str | os.PathLike = True,
    accelerator: str = "auto",
    precision: Precision = "auto",
    progress: bool = True,
) -> Audit:
    """List the leaks, duplicates and suspect labels in all splits of ``data``. No file changes.

    Duplicates are found without a model. Class labels are checked by a linear probe on the models'
    features, with each sample, its duplicates and its group held out.

    Args:
        data: As in :func:`triage`, like the arguments that are not listed here.
        models: One model or several, whose features are concatenated.

    Returns:
        The findings. If no model can be run, they still list the leaks and duplicates.

    Example:
        >>> from torch import nn
        >>> from sfda_lightning.data import digits
        >>> dataset = digits().train
        >>> dataset.targets[dataset.targets.argmin()] = 7  # mislabel a 0
        >>> suspect = audit(dataset, nn.Flatten(), cache=False, progress=False).suspect_labels[0]
        >>> suspect["label"], suspect["suggested"]
        ('7', '0')
    """
    check_choice("precision", precision, Precision)
    model_options = ModelOptions(image_size, crop)
    options = DataOptions(label, task, images, path_column, split_column, group_column, unlabelled)
    splits = read_splits(data, options)
    if progress:
        print_splits_description(splits)
    dataset = reduce(LabeledDataset.concatenate, splits.datasets_by_split_name.values())
    if len(dataset) > _MAX_SAMPLE_COUNT:
        raise ValueError(
            f"`data` must have at most {_MAX_SAMPLE_COUNT:,} {dataset.modality.plural_noun}, got "
            f"{len(dataset):,}. Audit one subset at a time."
        )
    split_names = [
        name for name, split in splits.datasets_by_split_name.items() for _ in range(len(split))
    ]
    has_classes = dataset.task == "classification"
    requests = (
        build_extraction_requests(models, model_options, (FEATURES, STAGES), len(dataset.classes))
        if has_classes
        else []
    )

    def run_audit(device: torch.device, collectives: Collectives) -> Audit:
        check_audit_fits_in_memory(dataset, requests, device, collectives)
        progress_bars = create_progress_bar(progress)
        feature_cache = Cache(resolve_cache_directory(cache), collectives)
        extractor = Extractor(dataset, feature_cache, device, progress_bars, precision=precision)
        stages: list[Tensor] = []
        with progress_bars, closing(extractor):
            prepared = extractor.load_models_and_decode_samples(requests, seed=0)
            extractor.run_per_model_and_record_failures(
                prepared,
                lambda request: stages.extend(extractor.extract_model_outputs(request).stages),
            )
        try:
            label_findings = (
                _find_label_issues_with_probe(extractor, stages, split_names) if stages else {}
            )
        except UnscorableError as error:
            label_findings = {}
            extractor.failures.append(ModelFailure.from_error("the check of the labels", error))
        decoding = extractor.index.decoding
        duplicate_groups = extractor.index.duplicate_groups
        return Audit(
            **collect_duplicate_findings(dataset, duplicate_groups, decoding.digests, split_names),
            **label_findings,
            samples=len(decoding.digests),
            failed=extractor.failures,
            skipped=decoding.get_decode_errors_by_name(dataset),
            data=summarize_splits_as_dict(splits),
            _dataset=dataset,
        )

    return launch_job_on_devices(run_audit, accelerator, 1, 1)


def _find_label_issues_with_probe(
    extractor: Extractor, stages: list[Tensor], split_names: list[str]
) -> dict[str, Any]:
    order = torch.tensor(extractor.index.order)
    subset = extractor.index.dataset.subset(order)
    subset = replace(
        subset,
        groups=merge_user_and_duplicate_groups(subset, extractor.index.duplicate_groups[order]),
    )
    stages = [stage.to(extractor.device) for stage in stages]
    details = score_multi_stage_features(stages, SampleLabels.from_dataset(subset))
    return collect_label_findings(subset, details, [split_names[index] for index in order.tolist()])
