"""The catalog of default backbones, and the selection from it when ``models`` is not given."""

from dataclasses import dataclass
from importlib.util import find_spec

_MAX_MODEL_COUNT = 5
_MIN_MODEL_COUNT = 3
_DEFAULT_BUDGET_SECONDS = 600
_INFERENCE_FRACTION = 0.2  # of the budget; loading, decoding and short fine-tunes take the rest
_MAX_PLANNED_IMAGE_COUNT = 1500  # a budget reduces the image count before the model count
_ACCELERATOR_SPEEDUP = 30
_REFERENCE_IMAGE_SIZE = 224


@dataclass(frozen=True)
class CatalogEntry:
    """A default model. Its latency is for one image on two Zen 3 cores."""

    name: str
    family: str
    parameter_count: float
    latency_ms: float


# Sorted by the model effect in prior.json, best first.
CATALOG = (
    CatalogEntry("convnext_tiny.fb_in22k_ft_in1k", "ConvNeXt", 27.9e6, 84),
    CatalogEntry("facebook/dinov2-small", "DINOv2", 22.1e6, 94),
    CatalogEntry("vit_small_patch16_224.augreg_in21k_ft_in1k", "ViT", 21.7e6, 59),
    CatalogEntry("resnet50.a1_in1k", "ResNet", 23.6e6, 62),
    CatalogEntry("efficientnet_b0.ra_in1k", "EfficientNet", 4.1e6, 16),
    CatalogEntry("convnext_pico.d1_in1k", "ConvNeXt", 8.6e6, 22),
    CatalogEntry("convnext_atto.d2_in1k", "ConvNeXt", 3.4e6, 11),
    CatalogEntry("mobilenetv3_large_100.ra_in1k", "MobileNet", 4.3e6, 9),
    CatalogEntry("mobilenetv2_100.ra_in1k", "MobileNet", 2.3e6, 11),
    CatalogEntry("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "ViT", 5.6e6, 18),
    CatalogEntry("resnet18.a1_in1k", "ResNet", 11.2e6, 25),
    CatalogEntry("mobilenetv3_small_100.lamb_in1k", "MobileNet", 1.6e6, 3),
)


def select_catalog_models_within_budget(
    image_count: int,
    image_size: int | None,
    has_accelerator: bool,
    budget: float | None,
    max_params: float | None,
) -> list[str]:
    """Return the best model of each of several families, within ``budget`` and ``max_params``.

    No model may take over half of the remaining time, so later models are cheaper.
    """
    candidates = [
        entry
        for entry in CATALOG
        if entry.parameter_count <= (max_params or entry.parameter_count)
        and ("/" not in entry.name or find_spec("transformers"))
    ]
    if not candidates:
        min_parameter_count = min(entry.parameter_count for entry in CATALOG)
        raise ValueError(
            f"`max_params` must be at least {min_parameter_count:,.0f} for the default models, "
            f"got {max_params:,.0f}. Raise `max_params`, or name smaller `models`."
        )
    relative_area = ((image_size or _REFERENCE_IMAGE_SIZE) / _REFERENCE_IMAGE_SIZE) ** 2
    workload = min(image_count, _MAX_PLANNED_IMAGE_COUNT) * relative_area
    remaining_ms = 1000 * _INFERENCE_FRACTION * (budget or _DEFAULT_BUDGET_SECONDS) / workload
    if has_accelerator:
        remaining_ms *= _ACCELERATOR_SPEEDUP
    name_by_family: dict[str, str] = {}
    for entry in candidates:
        is_affordable = entry.latency_ms < remaining_ms / 2
        is_new_family = entry.family not in name_by_family
        if is_affordable and is_new_family and len(name_by_family) < _MAX_MODEL_COUNT:
            name_by_family[entry.family] = entry.name
            remaining_ms -= entry.latency_ms
    for entry in sorted(candidates, key=lambda entry: entry.latency_ms):
        if len(name_by_family) < _MIN_MODEL_COUNT:
            name_by_family.setdefault(entry.family, entry.name)
    return list(name_by_family.values())
