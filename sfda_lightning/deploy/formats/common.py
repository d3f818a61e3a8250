"""Helpers that the export formats share."""

from torch import Tensor

from sfda_lightning.finetune import FineTuner
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor

_RELATIVE_TOLERANCE = 1e-3


def fold_target_scaling_into_head(module: FineTuner) -> tuple[Tensor, Tensor]:
    """Return the head's weight and bias, with the temperature or the target scaling folded in."""
    scale = module.objective.scale / module.objective.temperature
    mean = module.objective.mean
    return module.head.weight * scale[:, None], module.head.bias * scale + mean


def require_image_preprocessor(module: FineTuner) -> ImagePreprocessor:
    if not isinstance(module.preprocessing, ImagePreprocessor):
        raise ValueError(f"Only a vision model can be exported, got {module.backbone.name}.")
    return module.preprocessing


def make_normalized_example_images(module: FineTuner, batch_size: int) -> Tensor:
    """Return the preprocessor's example batch, normalized."""
    preprocessor = module.preprocessing
    batch = preprocessor.convert_to_model_input(preprocessor.make_example_batch(batch_size))
    return batch[preprocessor.main_input_name].contiguous()


def check_outputs_match_model(
    module: FineTuner, pixel_values: Tensor, actual: Tensor, name: str
) -> None:
    """Raise unless ``actual`` is the module's output for the normalized ``pixel_values``."""
    batch = module.backbone.wrap_inputs_in_batch_dict(pixel_values)
    features = module.backbone.extract_features(batch)
    expected = module.objective(module.head(features))
    if not expected.isfinite().all():
        raise ValueError("The model outputs NaN or inf: its training diverged. Train it again.")
    magnitude = (expected - module.objective.mean).abs().max() + module.objective.scale
    tolerance = _RELATIVE_TOLERANCE * magnitude
    if actual.shape != expected.shape or not ((actual - expected).abs() <= tolerance).all():
        raise build_mismatch_error(name, "outputs")


def build_mismatch_error(name: str, subject: str) -> ValueError:
    return ValueError(
        f"{name} does not reproduce this model's {subject}, so nothing was exported. Use the "
        "checkpoint with `sfda predict` or `FineTuner.load_from_checkpoint`."
    )
