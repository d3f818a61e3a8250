"""Run each function of runtime/compat.py on real objects, after checking its private names."""

import copy
import re
from operator import attrgetter

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import WandbLogger
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Metric, SumMetric

from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.runtime import compat
from tests.callbacks.helpers import Net, fit_module, make_train_loader, make_val_loader
from tests.helpers import ROOT


def require_attributes(owner, *names):
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            label = getattr(owner, "__name__", type(owner).__name__)
            pytest.fail(
                f"The private name {label}.{name} no longer exists. Update runtime/compat.py."
            )


def test_bfloat16_support():
    if torch.backends.mkldnn.is_available():
        require_attributes(torch, "ops.mkldnn._is_mkldnn_bf16_supported")
    assert isinstance(compat.cpu_has_bfloat16(), bool)
    require_attributes(torch, "cpu._is_avx512_bf16_supported")
    assert compat.cpu_has_native_bfloat16() <= compat.cpu_has_bfloat16()


def test_foreach_operations():
    require_attributes(
        torch, "_foreach_add_", "_foreach_addcmul_", "_foreach_copy_", "_foreach_norm"
    )
    terms = [torch.tensor([3.0, 4.0]), torch.tensor([2.0])]
    totals = [torch.zeros(2), torch.zeros(1)]
    compat.copy_tensors_(totals, terms)
    compat.add_scaled_tensors_(totals, terms, 2)
    compat.add_squared_tensors_(totals, terms, 10)
    assert [total.tolist() for total in totals] == [[99, 172], [46]]
    assert compat.compute_tensor_norms(terms).tolist() == [5, 2]


def test_nested_containers():
    require_attributes(torch, "utils._pytree.tree_leaves", "utils._pytree.tree_map")
    nested = {"a": (torch.tensor(1), "x"), "b": [torch.tensor(2)]}
    assert compat.list_nested_tensors(nested) == [1, 2]
    assert compat.map_pytree_leaves(lambda leaf: 2 * leaf, nested) == {"a": (2, "xx"), "b": [4]}


def test_intercept_operators():
    written = []

    def run_operator(operator, args, kwargs):
        written.extend(compat.list_written_tensors(operator, args, kwargs))
        return operator(*args, **kwargs)

    first, second = torch.ones(2), torch.ones(2)
    with compat.intercept_operators(run_operator):
        first.add_(first + second)
        torch.mul(first, 2, out=second)
    assert list(map(id, written)) == [id(first), id(second)]


def test_list_forward_hooks():
    layer = nn.Identity()
    global_registry = torch.nn.modules.module
    require_attributes(layer, "_forward_hooks", "_forward_pre_hooks")
    require_attributes(global_registry, "_global_forward_hooks", "_global_forward_pre_hooks")
    layer.register_forward_pre_hook(min)
    layer.register_forward_hook(max)
    with (
        global_registry.register_module_forward_pre_hook(any),
        global_registry.register_module_forward_hook(all),
    ):
        assert compat.list_forward_hooks(layer) == [min, max, any, all]


def test_forward_hook_key_and_removal():
    layer = nn.Identity()
    calls = []
    require_attributes(layer, "_forward_hooks", "_forward_hooks_with_kwargs")

    def record_call(module, args, kwargs, output):
        calls.append((kwargs, output, list(module._forward_hooks)))

    for _ in range(2):
        with compat.use_forward_hook_without_recompile(layer, record_call):
            layer(input=5)
        layer(6)
    assert calls == [({"input": 5}, 5, [id(record_call)])] * 2


def test_compiled_module_detection_and_names():
    top_level, wrapped, in_place = Net(), Net(), Net()
    require_attributes(top_level, "_compiler_ctx", "_compiled_call_impl")
    assert not compat.is_compiled(top_level)

    wrapped.body = torch.compile(wrapped.body, backend="eager")
    require_attributes(wrapped.body, "_orig_mod")
    assert list(map(compat.strip_torch_compile_prefix, wrapped.state_dict())) == list(
        top_level.state_dict()
    )

    in_place.body.compile(backend="eager")
    create_quiet_trainer(accelerator="cpu", limit_val_batches=0).validate(
        torch.compile(top_level, backend="eager"), make_val_loader(), verbose=False
    )
    assert all(map(compat.is_compiled, (top_level, wrapped, in_place)))


def test_loader_copy_detaches_workers():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    require_attributes(loader, "_iterator")
    loader._iterator = workers = iter(DataLoader(range(4)))  # real workers are slow to start
    copied = copy.copy(loader)
    compat.disable_persistent_workers(copied)
    assert (copied._iterator, copied.persistent_workers) == (None, False)
    assert (loader._iterator, loader.persistent_workers) == (workers, True)


def test_metric_batch_value_and_plot():
    metric = SumMetric()
    require_attributes(metric, "_forward_cache", "_plot")
    assert metric(2.0) == metric._forward_cache
    compat.set_metric_forward_cache(metric, torch.tensor(3.0))
    assert metric._forward_cache == 3
    assert compat.plot_metric(metric, None, None)[1].get_ylabel() == "SumMetric"


@pytest.mark.parametrize("sync_batchnorm", [False, True])
def test_sync_batch_norm(sync_batchnorm):
    trainer = create_quiet_trainer(
        accelerator="cpu", strategy="ddp", devices=2, sync_batchnorm=sync_batchnorm
    )
    require_attributes(trainer.strategy, "_layer_sync")
    assert compat.uses_sync_batch_norm(trainer) == sync_batchnorm


def test_batch_counts():
    counts = []

    class BatchCounter(Callback):
        def on_train_start(self, trainer, *_):
            require_attributes(
                trainer, "fit_loop.epoch_loop.total_batch_idx", "fit_loop.epoch_loop.batch_idx"
            )
            counts.append(
                (
                    compat.count_started_batches(trainer),
                    compat.count_started_batches_in_epoch(trainer),
                )
            )

        on_train_batch_start = on_train_start

    fit_module([BatchCounter()], val=None, limit_train_batches=2)
    assert counts == [(0, 0), (1, 1), (2, 2), (3, 1), (4, 2)]


def test_loaders_before_loop_setup():
    train_loader = make_train_loader()
    val_loaders = [make_val_loader(), make_train_loader(shuffle=False)]
    actual = []

    class EarlySetupNet(Net):
        def on_fit_start(self):
            require_attributes(self.trainer, "fit_loop.setup_data", "fit_loop.epoch_loop.val_loop")
            loop = self.trainer.fit_loop.epoch_loop.val_loop
            require_attributes(
                loop, "_combined_loader", "_data_source", "setup_data", "_max_batches"
            )
            compat.set_up_train_dataloader(self.trainer)
            actual.extend(
                [self.trainer.train_dataloader, compat.list_validation_loaders(self.trainer, None)]
            )

        def on_validation_start(self):
            require_attributes(self.trainer, "validate_loop")
            actual.append(compat.list_validation_loaders(self.trainer, None))

    trainer, module = fit_module(
        [], EarlySetupNet(), train_loader, val_loaders, max_epochs=0, num_sanity_val_steps=0
    )
    trainer.validate(module, val_loaders[1], verbose=False)
    assert actual == [
        train_loader,
        [(val_loaders[0], 7), (val_loaders[1], 9)],
        [(val_loaders[1], 9)],
    ]


def test_overridden_private_methods():
    require_attributes(Metric, "_apply")


def test_checkpoint_instantiator_removal():
    fit_module([], max_epochs=1)[0].save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt") | {"hyper_parameters": {"_instantiator": "absent.function"}}
    torch.save(checkpoint, "run.ckpt")
    with pytest.raises((ValueError, ImportError), match="absent"):
        Net.load_from_checkpoint("run.ckpt")
    compat.remove_cli_instantiator(checkpoint)
    torch.save(checkpoint, "run.ckpt")
    assert isinstance(Net.load_from_checkpoint("run.ckpt"), Net)


def test_resume_position():
    positions = []

    class PositionRecorder(Callback):
        def on_train_batch_start(self, trainer, *_):
            require_attributes(
                trainer, "fit_loop.epoch_progress.total", "fit_loop.epoch_loop.batch_progress"
            )
            positions.append(
                (
                    compat.count_processed_batches(trainer),
                    *compat.get_resume_epoch_and_batch(trainer),
                )
            )

        on_train_batch_end = on_train_epoch_end = on_train_batch_start

    fit_module([PositionRecorder()], val=None, limit_train_batches=2)
    assert positions[:6] == [(0, 0, 0), (1, 0, 1), (1, 0, 1), (2, 1, 0), (2, 1, 0), (2, 1, 0)]


def test_private_names_only_in_compat():
    pattern = re.compile(r"(?<!self)(?<!super\(\))\.(_(?!_)\w+)|\b(?:fit|epoch|validate)_loop\b")
    violations = []
    for path in ROOT.glob("sfda_lightning/**/*.py"):
        source = "" if path.name == "compat.py" else path.read_text()
        allowed = {"_asdict", "_replace"}  # namedtuple's public methods
        allowed |= set(re.findall(r"def (_\w+)", source))
        matches = pattern.finditer(source)
        violations += [(path.name, match[0]) for match in matches if match[1] not in allowed]
    assert not violations, "Move these into runtime/compat.py"


def test_training_schedule_and_logger_step():
    observations = []

    class ScheduleRecorder(Callback):
        def on_train_batch_end(self, trainer, *_):
            require_attributes(
                trainer,
                "_val_check_time_interval",
                "fit_loop._can_stop_early",
                "fit_loop._data_fetcher",
                "fit_loop.epoch_loop._batches_that_stepped",
                "fit_loop.epoch_loop._should_check_val_fx",
            )
            is_scheduled = compat.is_validation_scheduled(trainer)
            is_stopping = compat.is_stop_condition_met(trainer)
            observations.append((compat.get_logger_step(trainer), is_scheduled, is_stopping))

    settings = {"max_steps": 3, "val_check_interval": 2, "enable_checkpointing": True}
    trainer, _ = fit_module([ScheduleRecorder()], **settings)
    assert observations == [(0, False, False), (1, True, False), (2, False, True)]
    require_attributes(trainer.checkpoint_callback, "_last_global_step_saved")
    assert compat.get_last_saved_step(trainer.checkpoint_callback) == 2


def test_logger_prefix():
    logger = WandbLogger(prefix="fold0")
    require_attributes(logger, "_prefix")
    assert compat.get_logger_prefix(logger) == "fold0"
