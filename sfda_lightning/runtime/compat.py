"""Every private name of torch, torchmetrics or Lightning that this package uses.

Each is accessed only when its function is called, so a release that removes one cannot break
``import sfda_lightning``. tests/test_compat.py calls them all. Lightning's and torchmetrics'
objects are typed ``Any``, as this package's lower layers import neither.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

# The qualified names in pickles, which differ between NumPy 1 and 2, and in Python 3.13.
PICKLED_NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
PICKLED_NUMPY_ARRAYS = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
PICKLED_PATH_MODULES = ("pathlib", "pathlib._local")
COMPILER_MODULE = "torch._dynamo"

# torch: kernels. A `_foreach` operation handles a whole list of tensors in a few kernel launches.


@cache
def cpu_has_bfloat16() -> bool:
    """Whether oneDNN has bfloat16 kernels for this processor."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def use_highest_matmul_precision() -> Iterator[None]:
    """Apply ``set_float32_matmul_precision("highest")``, and restore the exact settings on exit.

    The public API cannot: an ``fp32_precision`` of "none" reads as its parent's value, and
    ``get_float32_matmul_precision`` raises if it disagrees with the per-backend flags.
    """
    get_flag = torch._C._get_fp32_precision_getter
    set_flag = torch._C._set_fp32_precision_setter
    parent_flags = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
    matmul_flags = [("cuda", "matmul"), ("mkldnn", "matmul")]
    saved_flags = {}
    for flag in parent_flags + matmul_flags:  # a flag is read after its parents are cleared
        saved_flags[flag] = get_flag(*flag)
        set_flag(*flag, "none")
    saved_precision = torch.get_float32_matmul_precision()
    for flag in parent_flags:
        set_flag(*flag, saved_flags[flag])
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(saved_precision)
        for flag in matmul_flags:
            set_flag(*flag, saved_flags[flag])


@cache
def cpu_has_native_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. On plain AVX-512, bfloat16 is slower."""
    return cpu_has_bfloat16() and torch.cpu._is_avx512_bf16_supported()


def add_scaled_tensors_(totals: list[Tensor], terms: list[Tensor], scale: float) -> None:
    """Compute ``total += scale * term`` for each pair."""
    torch._foreach_add_(totals, terms, alpha=scale)


def add_squared_tensors_(totals: list[Tensor], terms: list[Tensor], scale: float) -> None:
    """Compute ``total += scale * term**2`` for each pair."""
    torch._foreach_addcmul_(totals, terms, terms, value=scale)


def copy_tensors_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Call ``target.copy_(source)`` for each pair."""
    torch._foreach_copy_(targets, sources)


def compute_tensor_norms(tensors: list[Tensor]) -> Tensor:
    """Return a vector of the tensors' Euclidean norms."""
    return torch.stack(torch._foreach_norm(tensors))


# torch: nested containers


def list_nested_tensors(nested: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts."""
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def map_pytree_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    """Rebuild nested tuples, lists and dicts, with ``function`` applied to each leaf."""
    from torch.utils._pytree import tree_map

    return tree_map(function, nested)


# torch: operators


def intercept_operators(run_operator: Callable[[Any, Any, dict[str, Any]], Any]) -> Any:
    """Return a context in which ``run_operator(operator, args, kwargs)`` runs each operator."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return run_operator(func, args, kwargs or {})

    return Interceptor()


def list_written_tensors(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that an intercepted ``operator`` modifies."""
    parameters = operator._schema.arguments
    values = dict(zip((item.name for item in parameters), args, strict=False)) | kwargs
    names = [item.name for item in parameters if item.alias_info and item.alias_info.is_write]
    if values.get("training"):  # BatchNorm's schema does not declare these
        names += ["running_mean", "running_var"]
    return list_nested_tensors([values.get(name) for name in names])


# torch: modules and loaders


def list_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return a module's forward pre-hooks and forward hooks, including the global ones."""
    registries = (
        module._forward_pre_hooks,
        module._forward_hooks,
        torch.nn.modules.module._global_forward_pre_hooks,
        torch.nn.modules.module._global_forward_hooks,
    )
    return [hook for registry in registries for hook in registry.values()]


@contextmanager
def use_forward_hook_without_recompile(
    layer: nn.Module, hook: Callable[..., None]
) -> Iterator[None]:
    """Register ``hook(layer, args, kwargs, output)``, under the same key each time.

    ``register_forward_hook`` takes a new key on each call, which makes compiled code recompile.
    """
    key = id(hook)
    layer._forward_hooks_with_kwargs[key] = True
    layer._forward_hooks[key] = hook
    try:
        yield
    finally:
        layer._forward_hooks.pop(key, None)
        layer._forward_hooks_with_kwargs.pop(key, None)


def strip_torch_compile_prefix(name: str) -> str:
    """Return the name that a submodule or parameter has without ``torch.compile``."""
    return ".".join(segment for segment in name.split(".") if segment != "_orig_mod")


def is_compiled(module: Any) -> bool:
    """Whether a LightningModule, or any of its submodules, was passed to ``torch.compile``."""
    return module._compiler_ctx is not None or any(
        hasattr(layer, "_orig_mod") or layer._compiled_call_impl for layer in module.modules()
    )


def is_loader_iterator(item: Any) -> bool:
    """Whether ``item`` is the result of ``iter(DataLoader(...))``."""
    return isinstance(item, torch.utils.data.dataloader._BaseDataLoaderIter)


def create_loader_from_iterator(iterator: Any) -> DataLoader:
    """Return a loader without workers that yields the batches of ``iterator``'s loader."""
    loader = DataLoader(iterator._dataset, batch_size=None, collate_fn=iterator._collate_fn)
    name = "batch_sampler" if iterator._auto_collation else "sampler"
    vars(loader).update({name: iterator._index_sampler, "drop_last": iterator._drop_last})
    return loader


def disable_persistent_workers(loader: DataLoader) -> None:
    """Stop a shallow copy of a loader from sharing the original's persistent workers."""
    vars(loader).update(_iterator=None, persistent_workers=False)


# torchmetrics


def set_metric_forward_cache(metric: Any, value: Tensor) -> None:
    """Store the result of ``forward`` where ``self.log(..., on_step=True)`` reads it."""
    metric._forward_cache = value


def plot_metric(metric: Any, values: Any, ax: Any) -> Any:
    """Draw torchmetrics' standard plot of one value or a sequence of them."""
    return metric._plot(values, ax)


# Lightning


def uses_sync_batch_norm(trainer: Any) -> bool:
    """Whether the strategy will convert the model's BatchNorm layers to SyncBatchNorm."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def count_processed_batches(trainer: Any) -> int:
    """Return the number of training batches whose step has run, over all epochs."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed


def get_resume_epoch_and_batch(trainer: Any) -> tuple[int, int]:
    """Return the epoch and batch index at which a checkpoint saved now would resume."""
    epochs = trainer.fit_loop.epoch_progress.total
    processed_count = trainer.fit_loop.epoch_loop.batch_progress.current.processed
    if epochs.started == epochs.processed:
        return epochs.processed, 0
    if processed_count >= trainer.num_training_batches:
        return epochs.processed + 1, 0
    return epochs.processed, processed_count


def count_started_batches(trainer: Any) -> int:
    """Return the number of training batches that this process has started, over all epochs."""
    return trainer.fit_loop.epoch_loop.total_batch_idx + 1


def count_started_batches_in_epoch(trainer: Any) -> int:
    """Return the number of training batches that this process has started in the current epoch."""
    return trainer.fit_loop.epoch_loop.batch_idx + 1


def set_up_train_dataloader(trainer: Any) -> None:
    """Make ``trainer.train_dataloader`` available before the fit loop sets it up."""
    trainer.fit_loop.setup_data()


def create_train_dataloader(trainer: Any) -> Any:
    """Return the user's training loader, without setting up the fit loop."""
    return trainer.fit_loop._data_source.dataloader()


def list_validation_loaders(
    trainer: Any, call_hook: Callable[[Any, str], Any]
) -> list[tuple[Any, float]]:
    """Return each validation loader, with the number of its batches that the Trainer will read.

    If the Trainer has none yet, they come from ``call_hook(module_or_datamodule, hook_name)``.
    """
    is_fitting = trainer.state.fn == "fit"
    loop = trainer.fit_loop.epoch_loop.val_loop if is_fitting else trainer.validate_loop
    # A copy, so that a loop that has not loaded its data yet still does so at its usual time.
    loop = copy.copy(loop)
    if loop._combined_loader is None:
        source = loop._data_source = copy.copy(loop._data_source)
        if source.is_module():
            source.dataloader = partial(call_hook, source.instance, source.name)
        loop.setup_data()
    if loop._combined_loader is None:
        return []
    # Not `max_batches`, which the sanity check lowers.
    return list(zip(loop._combined_loader.flattened, loop._max_batches, strict=True))


def remove_cli_instantiator(checkpoint: dict[str, Any]) -> None:
    """Make ``load_from_checkpoint`` call the module's class, and not LightningCLI's parser."""
    checkpoint["hyper_parameters"].pop("_instantiator", None)


def get_logger_step(trainer: Any) -> int:
    """Return the step of the rows that Lightning logs for the current training batch.

    It counts the earlier batches that stepped, whereas ``global_step`` counts every optimizer.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def get_logger_prefix(logger: Any) -> str:
    """Return the ``prefix`` argument of a ``WandbLogger``."""
    return logger._prefix


def is_validation_scheduled(trainer: Any) -> bool:
    """Whether validation is due after this training batch. False for a time-based interval."""
    if trainer._val_check_time_interval is not None:
        return False
    return trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)


def is_stop_condition_met(trainer: Any) -> bool:
    """Whether ``max_steps`` or ``should_stop`` ends training before the next batch."""
    if 0 <= trainer.max_steps <= trainer.global_step:
        return True
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def get_last_saved_step(model_checkpoint: Any) -> int:
    """Return the ``global_step`` of the last save that a ``ModelCheckpoint`` completed."""
    return model_checkpoint._last_global_step_saved


def set_max_epochs(trainer: Any, epoch_count: int) -> None:
    """Set the ``max_epochs`` of a Trainer whose training has not started."""
    trainer.fit_loop.max_epochs = epoch_count


def limit_training_batches(trainer: Any, batch_count: int) -> None:
    """End each epoch, and validate, after ``batch_count`` batches of a loader that is set up."""
    trainer.fit_loop.max_batches = trainer.val_check_batch = batch_count
