"""Data loaders that preprocess samples for the Trainer's model."""

import logging
import os
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from sfda_lightning.choices import Task, check_positive
from sfda_lightning.data import Data, DataOptions, LabeledDataset, Splits
from sfda_lightning.data.class_names import relabel_with_stored_classes
from sfda_lightning.data.modality import Preprocessor
from sfda_lightning.data.provenance import Provenance
from sfda_lightning.data.reading import read_splits_requiring_train
from sfda_lightning.data.summary import format_splits_summary
from sfda_lightning.finetune.splitting import (
    TrainValSplitter,
    select_distinct_samples,
    split_off_leaked_samples,
)
from sfda_lightning.finetune.training.batches import (
    PreprocessedDataset,
    ResumableSampler,
    collate_labeled_samples,
    get_default_worker_count,
)
from sfda_lightning.records.fine_tuner import DATAMODULE_VERSION, migrate_datamodule_state
from sfda_lightning.runtime import compat

_LEAK_NOTICE = "Left out %d of the %s images, for sharing a group or a copy with training images."

_logger = logging.getLogger("lightning.pytorch.sfda")  # shown and silenced with Lightning's own


class ImageDataModule(LightningDataModule):
    """Load class directories, a table or a dataset for a :class:`FineTuner`.

    As in triage, unreadable images are skipped with a warning, and exact duplicates count once.
    Near duplicates stay on one side of the validation split, and validation and test images that
    leak from the training split are dropped. A model that is already fine-tuned is not validated on
    what it has seen, and a resumed run keeps its split, so ``splits`` may change when a run starts.

    Args:
        path: Class directories, a table, or ``"digits"``. In Python, also a DataFrame, a
            dataset, a DataLoader or a dict of splits.
        batch_size: The batch size of each process.
        val_fraction: The fraction of the training images to hold out, if there is no val split.
        max_train_samples: Train on a stratified sample of at most this many images.
        label: A table's label column, or several separated by commas.
        task: The type of the labels. By default it is inferred.
        num_workers: The number of loader workers. By default up to 8 for a GPU, and 0 for a CPU.
        seed: The seed of the validation split and of the training sample.
        images: The directory of a table's images.
        path_column: The column of image paths.
        split_column: The column with the values train, val and test, or "" for none.
        group_column: The column that groups images to hold out together, or "" for none.
        unlabelled: The values that mark an unlabeled row, separated by commas.

    Attributes:
        classes: The names of the classes, labels or regression targets.
        num_classes: The length of ``classes``.
        leaked: The number of validation images dropped for leaking from the training split.
        source: The splits as they were read.
        splits: The ``train``, ``val`` and ``test`` datasets; the last two may be None.
        task: The type of the labels.

    Example:
        >>> data = ImageDataModule("digits", max_train_samples=100)
        >>> data.task, data.num_classes, len(data.splits.train)
        ('classification', 10, 100)
    """

    def __init__(
        self,
        path: Data,
        batch_size: int = 16,
        val_fraction: float = 0.2,
        max_train_samples: int | None = None,
        label: str | None = None,
        task: Task | None = None,
        num_workers: int | None = None,
        seed: int = 0,
        images: str | os.PathLike | None = None,
        path_column: str | None = None,
        split_column: str | None = None,
        group_column: str | None = None,
        unlabelled: str | None = None,
    ) -> None:
        super().__init__()
        check_positive(batch_size=batch_size, max_train_samples=max_train_samples)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.options = DataOptions(
            label, task, images, path_column, split_column, group_column, unlabelled
        )
        self._create_splitter = partial(
            TrainValSplitter,
            val_fraction=val_fraction,
            max_train_samples=max_train_samples,
            seed=seed,
        )
        self._prevents_leaks = True
        self._set_source(read_splits_requiring_train(path, self.options))
        self._needs_selection = True
        self._test_dataset: LabeledDataset | None = None
        self._leaked_test_dataset: LabeledDataset | None = None
        self._order_seed = 0
        self._crops_randomly = False
        self._start = (0, 0)  # the epoch, and the sample offset within it

    def setup(self, stage: str) -> None:
        self._needs_selection = stage in ("fit", "validate")
        self._test_dataset = self._leaked_test_dataset = None
        if stage == "fit":  # `load_state_dict` runs later, and overrides the seed and the start
            seed = int(torch.randint(2**31, (), device="cpu"))
            self._order_seed = self.trainer.strategy.broadcast(seed) if self.trainer else seed
            self._start = (0, 0)
            self._crops_randomly = False
        else:
            self._adopt_model_classes()

    def adapt_splits_to_model(self) -> None:
        """Split by the model's provenance, once in each run, after its checkpoint is restored."""
        trainer: Any = self.trainer
        if not self._needs_selection or trainer is None:
            return
        self._needs_selection = False
        provenance = self._provenance
        is_fitting = trainer.state.fn == "fit"
        is_same_run = not is_fitting or trainer.ckpt_path is not None
        recorded = provenance.validation
        if is_same_run and recorded is not None and not self.source.val:
            found_count = self._splitter.count_recorded_samples(recorded)
            if is_fitting and found_count == 0:
                raise ValueError(
                    f"The data has changed: it has none of the {len(recorded.digests):,} images "
                    f"that {trainer.ckpt_path} was validated on. Restore them, or start a new run "
                    "with that checkpoint as the backbone (`--model`) instead of `ckpt_path`."
                )
            is_same_run = is_fitting or 2 * found_count > len(recorded.digests)
        self.select_samples(provenance, is_same_run)
        if is_fitting and trainer.is_global_zero:
            _logger.info(format_splits_summary(self.splits))
        if self.leaked and trainer.is_global_zero:
            _logger.info(_LEAK_NOTICE, self.leaked, "validation")

    def train_dataloader(self) -> DataLoader:
        trainer: Any = self.trainer
        self.adapt_splits_to_model()
        train = replace(self.splits.train, groups=self.selection.train_groups)
        augmentation_seed = self._order_seed if self._crops_randomly else None
        dataset = PreprocessedDataset(train, self._preprocessor, augmentation_seed)
        sampler = ResumableSampler(
            dataset, trainer.world_size, trainer.global_rank, self._order_seed, self._start
        )
        # BatchNorm's statistics are noisy in a small last batch, and undefined for one sample.
        batch_count, remainder = divmod(len(sampler), self.batch_size)
        drop_last = batch_count > 0 and remainder < max(2, self.batch_size / 4)
        return self._create_loader(dataset, sampler=sampler, drop_last=drop_last)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        self.adapt_splits_to_model()
        if not self.splits.val:
            return []
        return self._create_loader(PreprocessedDataset(self.splits.val, self._preprocessor))

    def test_dataloader(self) -> DataLoader:
        if self._test_dataset is None:
            self._test_dataset = self._select_test_samples()
        return self._create_loader(PreprocessedDataset(self._test_dataset, self._preprocessor))

    def create_leaked_test_loader(self) -> DataLoader | None:
        """Load the samples that ``test_dataloader`` left out, if there are any."""
        leaked = self._leaked_test_dataset
        return (
            self._create_loader(PreprocessedDataset(leaked, self._preprocessor)) if leaked else None
        )

    def predict_dataloader(self) -> DataLoader:
        """Load the first split that exists, of test, validation and training."""
        dataset = self.splits.val or self.splits.train
        if self.splits.test:
            dataset = select_distinct_samples(self.splits.test)
        dataset = self._adopt_model_decoding(dataset)
        return self._create_loader(PreprocessedDataset(dataset, self._preprocessor))

    def state_dict(self) -> dict[str, Any]:
        epoch, batch_index = (
            compat.get_resume_epoch_and_batch(self.trainer) if self.trainer else (0, 0)
        )
        return {
            "version": DATAMODULE_VERSION,
            "order_seed": self._order_seed,
            "start": (epoch, batch_index * self.batch_size),
            "prevents_leaks": self._prevents_leaks,
            "crops_randomly": self._crops_randomly,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = migrate_datamodule_state(state_dict)
        self._adopt_model_classes()  # Lightning has already restored the model
        self._order_seed = state["order_seed"]
        self._start = state["start"]
        self._crops_randomly = state["crops_randomly"]  # a resumed run keeps its augmentation
        self._prevents_leaks = state["prevents_leaks"]  # a resumed run must keep its split

    def select_samples(self, provenance: Provenance, is_same_run: bool) -> None:
        """Set ``splits`` for a model with ``provenance``, or as in its latest run."""
        self.selection = self._splitter.select_samples(
            provenance, is_same_run, self._prevents_leaks
        )
        self.splits = self.selection.splits
        self.leaked = self.selection.leaked_count

    def merge_validation_into_training(self) -> None:
        """Make the next fit train on the validation images too, and hold none out."""
        source = self.source
        train = source.train.concatenate(source.val) if source.val else source.train
        self._create_splitter = partial(self._create_splitter, val_fraction=0)
        self._set_source(replace(source, train=train, val=None))

    def _set_source(self, source: Splits) -> None:
        self.source = source
        self.classes = source.train.classes
        self.num_classes = len(self.classes)
        self.task = source.train.task
        self._splitter = self._create_splitter(source)
        self.select_samples(Provenance(), is_same_run=False)

    def _adopt_model_classes(self) -> None:
        """Use the model's class list, if it names the same classes in another way."""
        module = getattr(self.trainer, "lightning_module", None)
        source = relabel_with_stored_classes(self.source, getattr(module, "classes", None))
        if source is not self.source:
            self._set_source(source)

    def _adopt_model_decoding(self, dataset: LabeledDataset) -> LabeledDataset:
        """Decode on the scale of the model's training data, as `sfda test` does."""
        metadata = getattr(getattr(self.trainer, "lightning_module", None), "metadata", None)
        trained = getattr(metadata, "modality", dataset.modality)
        modality = dataset.modality.match_training_decoding(trained, dataset.has_files)
        return replace(dataset, modality=modality)

    def _select_test_samples(self) -> LabeledDataset:
        if self.splits.test is None:
            raise ValueError(
                f"`path` has no test split, only {list(self.splits.datasets_by_split_name)}."
            )
        dataset, self._leaked_test_dataset = split_off_leaked_samples(
            self._adopt_model_decoding(self.splits.test), self.source.train, self._provenance
        )
        if self._leaked_test_dataset:
            _logger.info(_LEAK_NOTICE, len(self._leaked_test_dataset), "test")
        return dataset

    @property
    def _provenance(self) -> Provenance:
        module = getattr(self.trainer, "lightning_module", None)
        return getattr(module, "provenance", None) or Provenance()

    @property
    def _preprocessor(self) -> Preprocessor:
        module = getattr(self.trainer, "lightning_module", None)
        preprocessor = getattr(module, "preprocessing", None)
        if preprocessor is None:
            raise RuntimeError("Pass this datamodule to a Trainer, together with a FineTuner.")
        return preprocessor

    def _create_loader(self, dataset: PreprocessedDataset, **options: Any) -> DataLoader:
        assert self.trainer is not None
        device = self.trainer.strategy.root_device
        worker_count = self.num_workers
        if worker_count is None:
            worker_count = get_default_worker_count(device, self.trainer.num_devices)
            options["multiprocessing_context"] = "fork" if worker_count else None
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            collate_fn=partial(collate_labeled_samples, dataset.preprocessor),
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=device.type == "cuda",
            **options,
        )
