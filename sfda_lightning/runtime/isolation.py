"""Run the user's code on a disposable copy of their module, so that it cannot affect training."""

import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor, nn

from sfda_lightning.runtime.collectives import SINGLE_PROCESS, Collectives
from sfda_lightning.runtime.compat import map_pytree_leaves
from sfda_lightning.runtime.copying import ObjectCopier
from sfda_lightning.runtime.sampling import fork_seeded_rng
from sfda_lightning.runtime.stubs import NoOp, UncopyableError

_NO_OP_METHODS = ("log", "log_dict", "manual_backward", "print", "toggle_optimizer")


class StopForward(BaseException):
    """Stops the user's step once its result is known.

    It is not an ``Exception``, so that an ``except Exception`` in the step does not catch it.
    """


@contextmanager
def use_disposable_copy(
    module: LightningModule, collectives: Collectives = SINGLE_PROCESS
) -> Iterator[LightningModule]:
    """Yield a copy of ``module`` in evaluation mode, inside ``use_evaluation_context``.

    Its ``trainer`` is a stub, through which it reaches only copies of the optimizers and the
    datamodule. Its tensors are freed on exit. Every process of ``collectives`` must enter.
    """
    copier = ObjectCopier()
    with ExitStack() as stack:
        stack.enter_context(use_evaluation_context(module))
        stack.callback(copier.free_cloned_tensors)

        def create_copy() -> LightningModule:
            model = _copy_with_stub_trainer(module, copier)
            stack.enter_context(copier.shared_memory.copy_on_write())
            stack.enter_context(_reject_calls_to_original(module))
            model.on_validation_model_eval()
            return model

        # Cloning may run out of memory, and the other processes must not block in the broadcast.
        model = collectives.run_and_sync_errors_across_ranks(create_copy)
        _broadcast_batch_norm_statistics(model, collectives)
        yield model


def bind_function_to_copy(function: Any, model: LightningModule) -> Any:
    """Return ``function`` with its references to the user's module redirected to ``model``."""
    return model.trainer.copy_object(function)  # type: ignore[attr-defined]


@contextmanager
def use_evaluation_context(module: LightningModule) -> Iterator[None]:
    """Run with fixed seeds, in eager mode and without autograd."""
    with ExitStack() as stack:
        # A tensor that was created in inference mode cannot take part in a backward pass.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(seed_global_rngs_temporarily(module.device))
        if any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
            # cuDNN has no backward pass in evaluation mode. Not `cudnn.flags`, which raises once
            # the user has set an `fp32_precision`.
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        yield


@contextmanager
def seed_global_rngs_temporarily(device: torch.device) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's global generators, and restore them on exit."""
    with ExitStack() as stack:
        stack.enter_context(fork_seeded_rng(device, 0))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        yield


def _copy_with_stub_trainer(module: LightningModule, copier: ObjectCopier) -> LightningModule:
    """Return a copy that does not log, and whose collectives involve no other process."""
    world_size = module.trainer.world_size
    model = copier.copy_object(module)
    vars(model).update(dict.fromkeys(_NO_OP_METHODS, NoOp()))

    def repeat_per_rank(leaf: Any) -> Any:
        is_gathered = isinstance(leaf, Tensor) and world_size > 1
        return torch.stack([leaf] * world_size) if is_gathered else leaf

    def return_local_value(value: Any, *args: Any, **kwargs: Any) -> Any:
        return value

    trainer = model.trainer
    trainer.state.stage = RunningStage.VALIDATING
    vars(trainer)["copy_object"] = copier.copy_object
    vars(trainer.strategy).update(
        all_gather=lambda data, *args, **kwargs: map_pytree_leaves(repeat_per_rank, data),
        broadcast=return_local_value,
        reduce=return_local_value,
        optimizer_step=lambda optimizer, closure, *args, **kwargs: closure(),
    )
    return model


@contextmanager
def _reject_calls_to_original(module: nn.Module) -> Iterator[None]:
    """Raise before a layer of ``module`` runs, which a step can reach through a global variable."""
    names = {id(layer): name for name, layer in module.named_modules()}

    def check_is_copy(layer: nn.Module, args: Any) -> None:
        if id(layer) in names and [*layer.parameters(), *layer.buffers()]:
            raise UncopyableError(
                f"it reaches the layer {names[id(layer)]!r} through a variable outside the "
                "module, and not through `self`"
            )

    with (
        nn.modules.module.register_module_forward_pre_hook(check_is_copy),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        yield


def _broadcast_batch_norm_statistics(module: nn.Module, collectives: Collectives) -> None:
    """Broadcast rank 0's running statistics, as the DDP wrapper does before evaluation."""
    if not collectives.is_single_process:
        for layer in module.modules():
            if getattr(layer, "running_mean", None) is not None:
                for buffer in layer.buffers(recurse=False):
                    torch.distributed.broadcast(buffer, 0, collectives.group)
