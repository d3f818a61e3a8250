import torch
import transformers

from tests.helpers import make_tinted_image

IMAGE = make_tinted_image(0, 0, size=(300, 200))
VIT_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_SQUARE_SIZE = {"height": 32, "width": 32}
# For each model type: its config arguments, its processor type, and the processor's arguments.
_MODEL_SPECS = {
    "MobileViT": (
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
        "MobileViT",
        {"size": {"shortest_edge": 37}, "crop_size": _SQUARE_SIZE},
    ),
    "ViTMAE": (
        VIT_CONFIG | {"image_size": 32, "patch_size": 8, "initializer_range": 0.3},
        "ViT",
        {"size": _SQUARE_SIZE},
    ),
    "Siglip2Vision": (
        VIT_CONFIG | {"num_patches": 9, "patch_size": 8},
        "Siglip2",
        {"patch_size": 8, "max_num_patches": 16},
    ),
    "ResNet": (
        {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
        "EfficientNet",
        {"size": _SQUARE_SIZE},
    ),
}


def compute_features(backbone, image=IMAGE):
    with torch.no_grad():
        return backbone(backbone.transform(image)[None])


def save_transformers_model(model_type, processor=None):
    """Save a small random model and its processor in the directory "model", and return both."""
    config_kwargs, processor_type, processor_kwargs = _MODEL_SPECS[model_type]
    config = getattr(transformers, f"{model_type}Config")(**config_kwargs)
    model = getattr(transformers, f"{model_type}Model")(config)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    if model_type == "MobileViT":
        # With the default BatchNorm statistics, its features barely depend on the image.
        with torch.no_grad():
            model(torch.rand(16, 3, 1, 1) + torch.randn(16, 3, 32, 32) / 10)
    model.eval()
    processor_class = getattr(transformers, f"{processor_type}ImageProcessor")
    processor = processor or processor_class(**processor_kwargs)
    model.save_pretrained("model")
    processor.save_pretrained("model")
    return model, processor
