"""Triage: which backbone should I fine-tune, what accuracy will I get, and at what cost?"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from sfda_lightning.backbones import ModelOptions
from sfda_lightning.backbones.loading import select_default_models
from sfda_lightning.choices import Crop, EnsembleRule, Precision, Task, check_choice, check_positive
from sfda_lightning.data import Data, DataOptions, LabeledDataset
from sfda_lightning.data.decoding import subsample_without_duplicate_files
from sfda_lightning.data.names import format_truncated_list
from sfda_lightning.data.reading import read_splits_requiring_train
from sfda_lightning.data.summary import print_splits_description, summarize_splits_as_dict
from sfda_lightning.extraction.cache import resolve_cache_directory
from sfda_lightning.extraction.model_list import (
    Models,
    build_extraction_requests,
    filter_by_parameter_count,
)
from sfda_lightning.extraction.processes import launch_job_on_devices
from sfda_lightning.extraction.request import STAGES
from sfda_lightning.functional import sfda_details
from sfda_lightning.measures import DEFAULT_MEASURE, HELDOUT_SFDA, Measure, get_measure_or_raise
from sfda_lightning.ranking.fit_command import (
    DEFAULT_CONFIG,
    add_fit_command_and_write_config,
    check_config_replaceable,
)
from sfda_lightning.ranking.job import run_triage_job
from sfda_lightning.ranking.result import Ranking
from sfda_lightning.ranking.selection.budget import TimeBudget
from sfda_lightning.ranking.selection.settings import TriageSettings
from sfda_lightning.ranking.selection.short_finetune import ShortFineTune

MAX_CLASSES = 25_000
_MAX_VALIDATION_SAMPLES = 1000


def triage(
    data: Data,
    models: Models | None = None,
    *,
    measure: str = DEFAULT_MEASURE,
    image_size: int | None = None,
    crop: Crop | None = None,
    max_samples: int = 5000,
    seed: int = 0,
    label: str | None = None,
    task: Task | None = None,
    images: str | os.PathLike | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    unlabelled: str | None = None,
    race: bool = False,
    ensemble: int | None = None,
    ensemble_rule: EnsembleRule = "top",
    audition: bool | None = None,
    budget: float | None = None,
    max_params: float | None = None,
    config: str | os.PathLike | None = None,
    cache: bool | str | os.PathLike = True,
    accelerator: str = "auto",
    precision: Precision = "auto",
    devices: int = 1,
    num_nodes: int = 1,
    progress: bool = True,
) -> Ranking:
    """Rank pretrained backbones by the accuracy that they should reach, fine-tuned on ``data``.

    The estimate combines linear probes of each frozen model, a prior fitted to past fine-tunes
    and, with 1,000 samples or more, a short fine-tune of a copy. Models within one percentage
    point share a rank. Other tasks and non-default measures are ranked by the frozen score.

    Args:
        data: Class directories, a table or DataFrame of paths and labels, a dataset of
            (sample, label), its DataLoader, or a dict of splits such as a ``DatasetDict``.
            The training split is scored, a validation split is checked for
            distribution shift, and a test split is never opened.
        models: Names (see :func:`~backbones.load_backbone`), timm wildcards, :class:`Backbone`
            objects or (module, transform) pairs; or a dict that names them. By default a
            shortlist that suits ``budget``, ``max_params`` and the device.
        measure: The measure to rank by: a name in :data:`~measures.MEASURES`.
        image_size: The input size for every model without a transform. By default its own size.
        crop: ``"model"`` gives each named model its own crop. By default it sees the whole frame.
        max_samples: Score a stratified subset of this size, or two per class if that is more.
        seed: The random seed of that subset.
        label: A table's label column, or several separated by commas.
        task: Overrides the task that is inferred from the labels.
        images, path_column, split_column, group_column, unlabelled: Override what is inferred
            about a table. See :func:`~data.read_data`.
        race: Drop clearly worse models on growing subsets, and fine-tune by successive halving.
        ensemble: Also choose this many models whose predictions to average.
        ensemble_rule: ``"top"`` takes the best ranked, ``"greedy"`` adds whichever model most
            helps the averaged prediction, and ``"complementarity"`` is the SFDA paper's rule.
        audition: Whether to run a short fine-tune of the leading models. By default, with 1,000
            samples or more. True also writes ``config``.
        budget: A time limit in seconds, met by using fewer samples and short fine-tunes.
        max_params: Leave out the models with more parameters.
        config: Write the winner's config for ``sfda fit`` here. With ``audition=True``, by default
            to ``sfda-winner.yaml``. A file that has been edited is never replaced.
        cache: Whether to keep features on disk, or the directory to keep them in.
        accelerator: ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"mps"``.
        precision: Of the forward passes: ``"32-true"``, ``"16-mixed"`` or ``"bf16-mixed"``. By
            default, named models run in half precision where the device is faster in it.
        devices: Processes on each node, one for each GPU.
        num_nodes: Nodes that torchrun or SLURM starts this on.
        progress: Show what was read, and progress bars, on standard error.

    Returns:
        The ranking. A model that cannot be loaded or run is listed under its ``failed``.

    Example:
        >>> from torch import nn
        >>> models = {"mean color": nn.Identity(), "pixels": nn.Flatten()}
        >>> ranking = triage("digits", models, max_samples=100, cache=False, progress=False)
        >>> ranking.best.model, ranking.best.expected_low > 0.8
        ('pixels', True)
    """
    check_positive(max_samples=max_samples, ensemble=ensemble, devices=devices, num_nodes=num_nodes)
    check_positive(budget=budget, max_params=max_params)
    check_choice("ensemble_rule", ensemble_rule, EnsembleRule)
    check_choice("precision", precision, Precision)
    model_options = ModelOptions(image_size, crop)
    time_budget = TimeBudget(budget)
    options = DataOptions(label, task, images, path_column, split_column, group_column, unlabelled)
    splits = read_splits_requiring_train(data, options)
    if progress:
        print_splits_description(splits)
    train = splits.train
    noun = train.modality.plural_noun
    measure_spec = get_measure_or_raise(measure, train.task, train.groups is not None)
    has_prior = train.modality.prior_path is not None
    predicts_accuracy = has_prior and measure == HELDOUT_SFDA and train.task == "classification"
    if race and ensemble:
        raise ValueError("Pass `race` or `ensemble`, not both: a race may drop an ensemble member.")
    if ensemble and ensemble_rule != "top" and train.task != "classification":
        raise ValueError(f"`ensemble_rule` must be 'top' for {train.task}, got {ensemble_rule!r}.")
    if audition and not predicts_accuracy:
        raise ValueError(
            f"`audition` needs class labels, the {HELDOUT_SFDA} measure and a modality with a "
            f"prior, got {train.task}, {measure} and {train.modality.name}."
        )
    config_file = Path(config or DEFAULT_CONFIG) if config or audition else None
    if config_file is not None:
        check_config_replaceable(config_file)

    if models is None:
        on_accelerator = accelerator != "cpu" and torch.accelerator.is_available()
        sample_count = min(len(train), max_samples)
        models = select_default_models(
            train.modality.name, sample_count, model_options, on_accelerator, budget, max_params
        )
    outputs = measure_spec.input_kind, STAGES  # STAGES for every measure, so all share the cache
    requests, too_large = filter_by_parameter_count(
        build_extraction_requests(models, model_options, outputs, len(train.classes)), max_params
    )
    if devices * num_nodes == 1:  # several processes would time differently, and disagree
        max_samples = time_budget.cap_sample_count_by_decode_time(train, max_samples)
    dataset = _sample_and_validate_subset(train, max_samples, seed, measure_spec)
    if audition and not ShortFineTune(dataset, seed).has_enough_held_out_samples:
        largest_counts = dataset.targets.bincount().sort(descending=True).values[:2].tolist()
        raise ValueError(
            f"`audition` needs at least four {noun} in each of two classes, got {largest_counts}."
        )
    validation_dataset = None
    notes = []
    if predicts_accuracy and splits.val and splits.val.classes == train.classes:
        # A class that is absent from training would be mistaken for distribution shift.
        is_known = torch.isin(splits.val.targets, dataset.targets)
        if known := splits.val.subset(is_known):
            validation_count = min(max_samples, _MAX_VALIDATION_SAMPLES)
            validation_dataset = subsample_without_duplicate_files(known, validation_count, seed)
        unseen = [train.classes[index] for index in splits.val.targets[~is_known].unique().tolist()]
        if unseen:
            names = format_truncated_list(unseen)
            notes.append(f"These classes have only validation {noun}: {names}.")
    if too_large:
        names = ", ".join(too_large)
        notes.append(f"Left out for having over {max_params:,.0f} parameters: {names}.")

    settings = TriageSettings(
        dataset=dataset,
        validation_dataset=validation_dataset,
        population=train,
        requests=requests,
        measure=measure,
        predicts_accuracy=predicts_accuracy,
        seed=seed,
        race=race,
        short_finetune=audition,
        budget=time_budget,
        ensemble_size=ensemble,
        ensemble_rule=ensemble_rule,
        cache_directory=resolve_cache_directory(cache),
        precision=precision,
        progress=progress,
    )
    ranking = launch_job_on_devices(
        partial(run_triage_job, settings), accelerator, devices, num_nodes
    )
    unsupported_files = {
        name: reason
        for name, reason in splits.left_out.items()
        if reason == train.modality.unknown_format_reason
    }
    skipped = ranking.skipped | unsupported_files
    ranking = replace(
        ranking, data=summarize_splits_as_dict(splits), skipped=skipped, notes=notes + ranking.notes
    )
    return add_fit_command_and_write_config(ranking, requests, data, options, config_file)


def _sample_and_validate_subset(
    dataset: LabeledDataset, size: int, seed: int, measure: Measure
) -> LabeledDataset:
    """Return the subset to score. Raise if no model could be scored on these labels."""
    class_count = len(dataset.strata.unique())
    if class_count > MAX_CLASSES:
        raise ValueError(
            f"`data` has {class_count:,} classes, over the limit of {MAX_CLASSES:,}. "
            "Check that the labels are not IDs, or rank on a subset of the classes."
        )
    if dataset.task == "classification" and class_count > 100 and 2 * class_count > len(dataset):
        raise ValueError(
            f"`data` needs two {dataset.modality.plural_noun} per class, got {len(dataset):,} for "
            f"{class_count:,} classes. If the labels are quantities, set `task` to regression."
        )
    subset = subsample_without_duplicate_files(dataset, max(size, 2 * class_count), seed)
    # Scoring a dummy feature raises any label error, such as a single class, before a model loads.
    holds_out = measure.group_handling == "held_out"
    sfda_details(
        torch.arange(len(subset), dtype=torch.float64)[:, None],
        subset.targets,
        variant="heldout" if holds_out else "released",
        rounds=0,
        groups=subset.groups if holds_out else None,
        task=subset.task,
    )
    return subset
