"""Locate the boundary between the backbone and the head in a trace."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from sfda_lightning.callbacks.capture.hooks import FeatureSource
from sfda_lightning.callbacks.capture.trace import Trace

_HEAD_NAMES = {"classifier", "fc", "head", "heads", "cls_head", "logits"}
_BACKBONE_NAMES = {"backbone", "encoder", "trunk", "body", "feature_extractor"}
# A wider vector is a flattened feature map, and its dense layers belong to the backbone (VGG).
_MAX_FEATURE_COUNT = 8192


class AmbiguousHeadError(ValueError):
    """Several layers could be the head."""


def create_ambiguous_head_error(names: Sequence[str]) -> AmbiguousHeadError:
    return AmbiguousHeadError(
        f"Cannot infer which of {names} is the head. Pass one, as in `head={names[-1]!r}`."
    )


def choose_classifier_layer(
    trace: Trace, candidates: Collection[str], optimized_layers: set[str]
) -> str | None:
    """Return the final layer in ``candidates`` that outputs the predictions."""
    names = [name for name in trace.terminal_weighted_layers if name in candidates]
    names = _filter_likely_heads(names, optimized_layers)
    if len({id(trace.layer_calls[name].input) for name in names}) > 1:
        raise create_ambiguous_head_error(names)
    return names[0] if names else None


def count_backbone_layers(trace: Trace, classifier: str) -> int:
    """Return the number of weighted layers in ``trace`` outside the head of ``classifier``."""
    return len(trace.layer_calls) - max(1, len(_find_head_layers(trace, classifier)))


def find_head_input(trace: Trace, classifier: str) -> FeatureSource:
    """Return the input of the head (one layer or an MLP) that ends in ``classifier``."""
    head_layers = _find_head_layers(trace, classifier) or [classifier]
    return FeatureSource(head_layers[-1], is_input=True)


def find_backbone_output(trace: Trace, optimized_layers: set[str]) -> FeatureSource | None:
    """For a model without a classifier, return a projector's input or the first module's output."""
    calls = trace.layer_calls
    dense_layers = [name for name in trace.terminal_weighted_layers if calls[name].is_dense]
    dense_layers = _filter_likely_heads(dense_layers, optimized_layers)
    if dense_layers and (projector := _find_head_layers(trace, dense_layers[0])):
        return FeatureSource(projector[-1], is_input=True)
    if not calls:
        return None
    # A teacher may run first, but is upstream of no optimized layer.
    optimized_calls = [call for call in trace.calls if call.name in optimized_layers]
    trained_layers = [
        name
        for name, call in calls.items()
        if name in optimized_layers
        or any(call.is_upstream_of(item.origin) for item in optimized_calls)
    ]
    first_path = next(iter(trained_layers or calls)).split(".")
    ancestors = [".".join(first_path[:depth]) for depth in range(1, len(first_path) + 1)]
    ancestors = [name for name in ancestors if name in trace.first_calls]
    decoders = [name for name in calls if "decoder" in name]
    encoders = [
        name for name in ancestors if not any(layer.startswith(f"{name}.") for layer in decoders)
    ]
    candidates = encoders or ancestors
    for name in candidates:
        if name.split(".")[-1] in _BACKBONE_NAMES:
            return FeatureSource(name, is_input=False)
    is_one_of_many_layers = candidates[0] in calls and len(calls) > 1
    return None if is_one_of_many_layers else FeatureSource(candidates[0], is_input=False)


def _filter_likely_heads(names: list[str], optimized_layers: set[str]) -> list[str]:
    """Prefer optimized layers, and among those the ones with a conventional head name."""
    names = [name for name in names if name in optimized_layers] or names
    return [name for name in names if _is_head_name(name)] or names


def _is_head_name(name: str) -> bool:
    return not _HEAD_NAMES.isdisjoint(name.split(".")[-2:]) and "aux" not in name.lower()


def _find_head_layers(trace: Trace, last_layer: str) -> list[str]:
    """Return the head's dense layers in reverse order, or [] if its start cannot be inferred.

    The head is the final chain of dense layers, excluding those inside the backbone's module, such
    as BERT's pooler.
    """
    calls = trace.layer_calls

    def has_generated_rows(name: str) -> bool:
        """Whether the layer takes the batch's inputs together with a generator's."""
        origin = calls[name].origin
        has_inputs = bool(origin.batch_paths - trace.label_paths)
        return has_inputs and not any(calls[other].origin.reads_inputs for other in origin.layers)

    chain = [last_layer]
    while len(predecessors := calls[chain[-1]].origin.layers) == 1:
        (name,) = predecessors
        if not calls[name].is_dense or name in chain or has_generated_rows(chain[-1]):
            break
        chain.append(name)
    origin = calls[chain[-1]].origin
    backbone = origin.layers
    is_one_module = chain[-1].rpartition(".")[0] == last_layer.rpartition(".")[0]
    # An input of unknown origin comes from a scripted backbone, or from the batch through NumPy.
    has_no_backbone = not backbone and (bool(origin.batch_paths) or not is_one_module)
    if has_no_backbone or has_generated_rows(chain[-1]):
        backbone = frozenset([chain.pop()])
        if not chain or is_one_module:
            return []

    def get_depth_shared_with_backbone(name: str) -> int:
        return max((_count_common_parent_modules(name, other) for other in backbone), default=0)

    max_depth = get_depth_shared_with_backbone(last_layer)
    head = list(takewhile(lambda name: get_depth_shared_with_backbone(name) <= max_depth, chain))
    features = calls[head[-1]].input
    return [] if features is not None and features.shape[-1] > _MAX_FEATURE_COUNT else head


def _count_common_parent_modules(first: str, second: str) -> int:
    pairs = zip(first.split("."), second.split("."), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
