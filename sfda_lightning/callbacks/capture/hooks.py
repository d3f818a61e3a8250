"""Forward hooks that copy features and predictions out of a forward pass."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.callbacks.capture.labels import find_attention_mask
from sfda_lightning.runtime.batches import strip_tensor_subclass
from sfda_lightning.runtime.compat import (
    strip_torch_compile_prefix,
    use_forward_hook_without_recompile,
)
from sfda_lightning.runtime.isolation import StopForward
from sfda_lightning.runtime.pooling import pool_features

# The functions that may convert a head's output to a prediction, as `exp` does for log rates.
OUTPUT_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": torch.exp,
    "softplus": nn.functional.softplus,
}


def get_named_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules by name, without the prefixes that ``torch.compile`` adds."""
    return {
        strip_torch_compile_prefix(name): layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if name
    }


def check_layer_names(module: nn.Module, names: Sequence[str]) -> None:
    """Raise a ``ValueError`` that suggests similar names if ``module`` lacks one of ``names``."""
    layers = get_named_layers(module)
    for name in names:
        if name not in layers:
            suffix_matches = [layer for layer in layers if layer.endswith(f".{name}")]
            children = [layer for layer in layers if "." not in layer]
            suggestions = suffix_matches or difflib.get_close_matches(name, layers) or children
            raise ValueError(
                f"`layer` and `head` must name submodules, got {name!r}. "
                f"Try one of {suggestions[:10]}."
            )


def copy_as_at_least_float32(features: Tensor) -> Tensor:
    """Return a copy in at least float32.

    An in-place ReLU may overwrite the original, and a slice would keep every token in memory.
    """
    return features.to(torch.promote_types(features.dtype, torch.float32), copy=True)


@dataclass(frozen=True)
class RowLayout:
    """The position of each sample's rows in a tensor, which may stack several views of a batch."""

    view_count: int | None = 1  # None for the first or the last rows of any number
    view_index: int | None = 0  # None to average the views, as for a classifier's crops or frames
    has_adjacent_views: bool = False

    def accepts_row_count(self, row_count: int, batch_size: int) -> bool:
        if self.view_count is None:
            return row_count > batch_size
        return row_count == batch_size * self.view_count

    def select_views(self, rows: Tensor, batch_size: int) -> Tensor:
        """Return the selected views of (rows, D) as (views, ``batch_size``, D)."""
        if (
            len(rows) == 1
            and rows.shape[1] > 1
            and self.accepts_row_count(rows.shape[1], batch_size)
        ):
            rows = rows if batch_size == 1 else rows.T  # a squeezed column
        if not self.accepts_row_count(len(rows), batch_size):
            raise ValueError(f"has {len(rows)} rows for {batch_size} labels")
        if self.view_count is None:
            return (rows[-batch_size:] if self.view_index else rows[:batch_size])[None]
        if self.has_adjacent_views:
            views = rows.unflatten(0, (batch_size, -1)).transpose(0, 1)
        else:
            views = rows.unflatten(0, (-1, batch_size))
        return views if self.view_index is None else views[self.view_index][None]


def list_row_layouts(row_count: int, batch_size: int) -> list[RowLayout]:
    """Return each layout that selects one view from ``row_count`` rows."""
    if row_count <= batch_size:
        return [RowLayout()]
    layouts = [RowLayout(None, 0), RowLayout(None, -1)]
    if row_count % batch_size == 0:
        view_count = row_count // batch_size
        layouts += [RowLayout(view_count, index) for index in range(1, view_count - 1)]
        layouts += [RowLayout(view_count, index, True) for index in range(view_count)]
    return layouts


@dataclass(frozen=True)
class FeatureSource:
    """The input or the output of a layer."""

    layer: str
    is_input: bool
    call_index: int = 0  # among the layer's calls in one step
    call_count: int | None = None  # in the traced step, if it ran to its end
    layout: RowLayout = RowLayout()
    activation: str | None = None  # a key of `OUTPUT_ACTIVATIONS`

    def __str__(self) -> str:
        return f"the {'input' if self.is_input else 'output'} of {self.layer!r}"


class _LayerHook:
    """A forward hook that stores the features of one call of a layer."""

    def __init__(self, source: FeatureSource) -> None:
        self.source = source
        self.error_message = ""
        self.features: Tensor | None = None
        self.attention_mask: Tensor | None = None
        self.call_count = 0

    @property
    def has_run(self) -> bool:
        return self.call_count > self.source.call_index

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.call_count += 1
        if self.call_count != self.source.call_index + 1:
            return
        try:
            value = [*args, *kwargs.values()][0] if self.source.is_input else output
            if isinstance(value, Tensor) and value.ndim == 1:  # see `RowLayout.select_views`
                value = strip_tensor_subclass(value)[None]
            features = pool_features(value, layer, self.attention_mask)
            self.features = copy_as_at_least_float32(features)
        except (ValueError, RuntimeError) as error:  # deferred, so that the step continues
            self.error_message = f"could not be read ({error})"

    def get_per_sample_features(self, batch_size: int) -> Tensor:
        """Return one row per sample."""
        source = self.source
        if self.features is None:
            raise ValueError(f"Layer {source.layer!r} {self.error_message or 'did not run'}.")
        try:
            views = source.layout.select_views(self.features, batch_size)
        except ValueError as error:
            raise ValueError(f"Layer {source.layer!r} {error}.") from None
        rows = views.mean(0) if len(views) > 1 else views[0]
        return OUTPUT_ACTIVATIONS[source.activation](rows) if source.activation else rows


class FeatureHooks:
    """Captures the features at ``sources``, and the head's output at ``output_source``."""

    def __init__(
        self, sources: Sequence[FeatureSource], output_source: FeatureSource | None = None
    ) -> None:
        self.feature_hooks = [_LayerHook(source) for source in sources]
        self._hooks = list(self.feature_hooks)
        self._output_hook = None
        self._stops_early = False
        if output_source is not None:
            self._output_hook = _LayerHook(output_source)
            self._hooks.append(self._output_hook)

    @contextmanager
    def register_feature_hooks(self, module: nn.Module, *, stop_early: bool) -> Iterator[None]:
        """Register the hooks. With ``stop_early``, raise ``StopForward`` once all have run."""
        layers = get_named_layers(module)
        self._stops_early = stop_early
        self.clear_captured_features()
        with ExitStack() as stack:
            for hook in self._hooks:
                layer = layers[hook.source.layer]
                stack.enter_context(use_forward_hook_without_recompile(layer, hook))
                if stop_early:
                    stack.enter_context(
                        layer.register_forward_hook(self._stop_forward_if_all_hooks_ran)
                    )
            yield

    def clear_captured_features(self, next_batch: Any = None) -> None:
        """Reset the hooks. Tokens that ``next_batch`` marks as padding will not be pooled."""
        attention_mask = find_attention_mask(next_batch)
        for hook in self._hooks:
            hook.features = None
            hook.error_message = ""
            hook.attention_mask = attention_mask
            hook.call_count = 0

    def pop_features_and_outputs(self, batch_size: int) -> tuple[list[Tensor], Tensor | None]:
        """Return and clear the features of each source, and the head's output if it is usable."""
        for hook in () if self._stops_early else self._hooks:
            # With other calls than in the traced step, `call_index` may select other inputs.
            if hook.source.call_count not in (None, hook.call_count):
                raise ValueError(
                    f"Layer {hook.source.layer!r} ran {hook.call_count} times, expected "
                    f"{hook.source.call_count}."
                )
        features = [hook.get_per_sample_features(batch_size) for hook in self.feature_hooks]
        outputs = None
        if self._output_hook is not None:
            with suppress(ValueError):
                outputs = self._output_hook.get_per_sample_features(batch_size)
        self.clear_captured_features()
        return features, outputs

    def _stop_forward_if_all_hooks_ran(self, *_: Any) -> None:
        if all(hook.has_run for hook in self._hooks):
            raise StopForward
