"""Measure how far the running statistics of BatchNorm layers have moved."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from sfda_lightning.callbacks.capture.hooks import get_named_layers
from sfda_lightning.callbacks.statistics.weights import select_evenly_spaced

_CHANNELS_PER_LAYER = 64
_DEFAULT_EPSILON = 1e-5


def subsample_running_statistics(
    module: nn.Module, layer_names: Sequence[str]
) -> dict[str, Tensor]:
    """Return a (C, 2) sketch of each running mean and standard deviation in the backbone.

    ``layer_names`` are the backbone's layers with a weight matrix. A normalization layer belongs
    to the backbone if its parent contains one of them, which excludes a head's or a teacher's.
    """
    sketches = {}
    for name, layer in get_named_layers(module).items():
        mean = getattr(layer, "running_mean", None)
        variance = getattr(layer, "running_var", None)
        if not (isinstance(mean, Tensor) and isinstance(variance, Tensor)):
            continue
        parent_prefix = name[: name.rfind(".") + 1]
        is_in_backbone = any(other.startswith(parent_prefix) for other in layer_names)
        if not is_in_backbone or nn.parameter.is_lazy(mean):
            continue
        deviation = (variance.float() + getattr(layer, "eps", _DEFAULT_EPSILON)).sqrt()
        statistics = torch.stack([mean.float().flatten(), deviation.flatten()], 1).detach()
        sketches[f"statistics/{name}"] = select_evenly_spaced(statistics, _CHANNELS_PER_LAYER).cpu()
    return sketches


def compute_running_statistics_change(
    initial: Mapping[str, Tensor], current: Mapping[str, Tensor]
) -> float | None:
    """Return the typical change of a normalized activation, in standard deviations.

    It is the mean over the layers of the median over the channels, because the variance of an
    inactive channel changes by orders of magnitude. None if no layer has running statistics.
    """
    changes = []
    for name, sketch in current.items():
        if name not in initial or initial[name].shape != sketch.shape:
            continue
        initial_mean, initial_deviation = initial[name].T
        mean, deviation = sketch.T
        shift = (mean - initial_mean) / initial_deviation
        log_scale = (deviation / initial_deviation).log()
        changes.append(float(torch.hypot(shift, log_scale).median()))
    return sum(changes) / len(changes) if changes else None
