import pytest
import torch
import transformers

from sfda_lightning.backbones import load_backbone
from sfda_lightning.backbones.vision.processors import infer_equivalent_preprocessor
from sfda_lightning.deploy.loading import load_fine_tuner
from sfda_lightning.extraction.cache import compute_model_fingerprint
from sfda_lightning.finetune import FineTuner
from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.records.fine_tuner import METADATA_KEY
from tests.backbones.helpers import IMAGE, VIT_CONFIG, compute_features, save_transformers_model
from tests.helpers import make_tinted_image

SQUARE_SIZE = {"height": 48, "width": 48}


def assert_features_close(actual, expected, tolerance=0.01):
    """Allow for the two libraries' resizing, which differs by one gray level in a few pixels."""
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "processor_kwargs"),
    [
        ("ViT", {"size": {"height": 48, "width": 64}, "do_rescale": False}),
        ("Bit", {"size": {"shortest_edge": 55}, "crop_size": SQUARE_SIZE}),
        ("Bit", {"size": {"shortest_edge": 41}, "crop_size": SQUARE_SIZE}),
        ("ConvNext", {"size": {"shortest_edge": 48}, "crop_pct": 0.9}),
        ("DeiT", {"size": {"height": 59, "width": 59}, "crop_size": SQUARE_SIZE}),
        ("EfficientNet", {"size": SQUARE_SIZE, "resample": 0}),
        (
            "EfficientNet",
            {"size": SQUARE_SIZE, "rescale_offset": True, "rescale_factor": 1 / 127.5},
        ),
        ("Levit", {"size": {"shortest_edge": 48}, "crop_size": SQUARE_SIZE}),
        ("MobileViT", {"size": {"shortest_edge": 54}, "crop_size": SQUARE_SIZE}),
        ("PoolFormer", {"size": SQUARE_SIZE, "crop_size": SQUARE_SIZE}),
    ],
)
def test_measured_preprocessor_agreement(model_type, processor_kwargs):
    processor = getattr(transformers, f"{model_type}ImageProcessor")(**processor_kwargs)
    preprocessing, channel_order = infer_equivalent_preprocessor(processor, 3, 48)
    for size in ((71, 53), (61, 97), (23, 29)):
        image = make_tinted_image(1, 0, size)
        expected = processor(image, return_tensors="pt")["pixel_values"].float()
        actual = preprocessing.normalize_uint8_pixels(preprocessing(image)[None])[:, channel_order]
        assert (actual - expected).abs().mean() < 0.02 * expected.std()


def test_unsupported_processor_requires_checkpoint():
    save_transformers_model(
        "ResNet", transformers.DonutImageProcessor(size=SQUARE_SIZE)
    )  # pads images
    with pytest.raises(ValueError, match=r"^DonutImageProcessor\w* does more than resize"):
        load_backbone("model", 32)
    module = FineTuner("model", 10)
    with pytest.raises(ValueError, match="does more than resize"):
        create_quiet_trainer(max_epochs=1, accelerator="cpu").fit(module, [(torch.zeros(1), 0)])
    checkpoint = {"hyper_parameters": dict(module.hparams), "state_dict": dict(module.state_dict())}
    torch.save(checkpoint, "old.ckpt")
    restored = load_fine_tuner("old.ckpt")
    assert (restored.preprocessing.size, restored.backbone.unsupported_reason) == ((48, 48), None)


def test_resume_restores_preprocessing():
    save_transformers_model("ResNet")
    module = FineTuner("model", 3)
    checkpoint = {"hyper_parameters": {}}
    FineTuner("model", 3).on_save_checkpoint(checkpoint)
    checkpoint[METADATA_KEY]["backbone"]["preprocessing"]["std"] = (0.5,) * 3
    module.on_load_checkpoint(checkpoint)
    assert module.preprocessing.std == module.backbone.preprocessing.std == (0.5,) * 3


@pytest.mark.parametrize("model_type", ["MobileViT", "ResNet", "Siglip2Vision"])
@torch.no_grad()
def test_transformers_feature_agreement(model_type):
    model, processor = save_transformers_model(model_type)
    image = make_tinted_image(0, 0, (70, 70))
    expected = model(*processor(image, return_tensors="pt").values()).pooler_output.flatten(1)
    backbone = load_backbone("model", crop="model")
    assert_features_close(compute_features(backbone, image), expected)
    first, second = (compute_model_fingerprint(load_backbone("model"), True) for _ in range(2))
    assert first == second
    assert compute_features(load_backbone("model", 64)).shape == expected.shape

    module = load_fine_tuner(FineTuner("model", 3, crop="model"))  # through a checkpoint
    assert_features_close(module.features(module.preprocessing(image)[None]), expected)


def test_mae_masking_disabled():
    model, processor = save_transformers_model("ViTMAE")
    model.config.mask_ratio = 0.0
    expected = model(**processor(IMAGE, return_tensors="pt")).last_hidden_state.mean(1)
    backbone = load_backbone("model")
    assert_features_close(compute_features(backbone), expected)
    assert torch.equal(compute_features(backbone), compute_features(backbone))


def test_mae_preserves_fingerprint_and_rng_state():
    save_transformers_model("ViTMAE")
    backbone = load_backbone("model")
    assert compute_model_fingerprint(backbone, True) == compute_model_fingerprint(
        load_backbone("model"), True
    )
    rng_state = torch.get_rng_state()
    compute_features(backbone)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_legacy_checkpoint_uses_declared_preprocessing():
    save_transformers_model("ResNet")
    module = FineTuner("model", 3)
    assert module.preprocessing.std == (0.25,) * 3  # the processor divides by 0.5 twice
    checkpoint = {"hyper_parameters": dict(module.hparams), "state_dict": dict(module.state_dict())}
    torch.save(checkpoint, "old.ckpt")
    restored = load_fine_tuner("old.ckpt")
    assert restored.preprocessing.std == load_fine_tuner(restored).preprocessing.std == (0.5,) * 3


@pytest.mark.parametrize("model_type", ["CLIP", "Siglip"])
def test_classifier_without_text_encoder(model_type):
    config = getattr(transformers, f"{model_type}Config")(
        vision_config=VIT_CONFIG | {"image_size": 48, "patch_size": 8}, text_config=VIT_CONFIG
    )
    model = getattr(transformers, f"{model_type}ForImageClassification")(config).eval()
    processor = transformers.ViTImageProcessor(size=SQUARE_SIZE)
    model.save_pretrained("model")
    processor.save_pretrained("model")
    expected = model.vision_model(**processor(IMAGE, return_tensors="pt")).pooler_output
    assert_features_close(compute_features(load_backbone("model")), expected)

    weights = {key: value for key, value in model.state_dict().items() if "fc1" not in key}
    model.save_pretrained("model", state_dict=weights)
    with pytest.raises(ValueError, match=r"lacks \d weights, such as vision_model"):
        load_backbone("model")


def test_missing_pooler_uses_class_token():
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, **VIT_CONFIG)
    ).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model.save_pretrained("vit")
    processor.save_pretrained("vit")
    expected = model.vit(**processor(IMAGE, return_tensors="pt")).last_hidden_state[:, 0]
    torch.testing.assert_close(compute_features(load_backbone("vit")), expected, atol=1e-3, rtol=0)
    assert compute_features(load_backbone("vit", 64)).shape == (1, 16)
