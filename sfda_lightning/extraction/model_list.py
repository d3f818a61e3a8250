"""Convert the ``models`` argument of ``triage`` to extraction requests."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from sfda_lightning.backbones import ModelOptions, expand_names
from sfda_lightning.backbones.loading import count_parameters
from sfda_lightning.backbones.user_module import (
    UserModel,
    adapt_user_backbone,
    is_module_with_transform,
)
from sfda_lightning.extraction.request import FEATURES, ExtractionRequest

MAX_MODELS = 500

Model = str | UserModel
Models = Model | Iterable[Model] | Mapping[str, Model]


def build_extraction_requests(
    models: Models,
    options: ModelOptions,
    outputs: tuple[str, ...] = (FEATURES,),
    class_count: int = 0,
) -> list[ExtractionRequest]:
    """Return one request per model, with wildcards expanded and unique names.

    A user's module whose last layer has ``class_count`` outputs is scored without that layer.
    """
    requests: dict[str, ExtractionRequest] = {}
    for name, model in _list_name_model_pairs(models):
        if isinstance(model, str):
            sources = expand_names([model])
            for source in sources:
                unique_name = name if name and len(sources) == 1 else source
                requests[unique_name] = ExtractionRequest(unique_name, source, options, outputs)
            continue
        backbone = adapt_user_backbone(model, options, class_count)
        unique_name = base_name = name or backbone.name
        suffix = 1
        while unique_name in requests:
            suffix += 1
            unique_name = f"{base_name} ({suffix})"
        requests[unique_name] = ExtractionRequest(unique_name, backbone, outputs=outputs)
    if not 0 < len(requests) <= MAX_MODELS:
        raise ValueError(
            f"`models` must name from 1 to {MAX_MODELS} models, got {len(requests):,}."
        )
    return list(requests.values())


def filter_by_parameter_count(
    requests: list[ExtractionRequest], max_params: float | None
) -> tuple[list[ExtractionRequest], list[str]]:
    """Return the requests with at most ``max_params`` parameters, and the names of the others."""
    if max_params is None:
        return requests, []
    parameter_counts = {
        request.name: _count_model_parameters_or_zero(request) for request in requests
    }
    min_count = min(parameter_counts.values())
    if min_count > max_params:
        raise ValueError(
            f"Every model exceeds `max_params` of {max_params:,.0f} parameters; the smallest has "
            f"{min_count:,}. Raise `max_params`, or pass smaller `models`."
        )
    too_large = [name for name, count in parameter_counts.items() if count > max_params]
    return [request for request in requests if request.name not in too_large], too_large


def _list_name_model_pairs(models: Any) -> list[tuple[str | None, Any]]:
    """Return (name, model) pairs. The name is None unless ``models`` is a mapping."""
    if isinstance(models, Mapping):
        return list(models.items())
    is_single_model = isinstance(models, str | nn.Module) or is_module_with_transform(models)
    return [(None, model) for model in ([models] if is_single_model else models)]


def _count_model_parameters_or_zero(request: ExtractionRequest) -> int:
    if not isinstance(request.model, str):
        return request.model.parameter_count
    try:
        return count_parameters(request.model, request.options)
    except Exception:  # loading the model raises again, and that failure is reported
        return 0
