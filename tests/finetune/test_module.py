import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from PIL import Image

from sfda_lightning.backbones import load_backbone
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer
from tests.finetune.helpers import fit_fine_tuner, save_timm_model
from tests.helpers import ROOT, make_tinted_image, run_python, write_class_directories


@pytest.mark.parametrize(
    "images",
    [
        torch.rand(2, 3, 32, 32).contiguous(memory_format=torch.channels_last),
        torch.zeros(3, 32, 32, dtype=torch.uint8),
        torch.zeros(2, 32, 32, 3, dtype=torch.uint8),
    ],
    ids=["floats", "no batch", "channels last"],
)
def test_invalid_input_raises_without_mutation(tiny_models, images):
    original = images.clone()
    with pytest.raises(ValueError, match=r"model\.preprocessing\(image\)"):
        FineTuner(tiny_models[0], 3, 32)(images)
    assert torch.equal(images, original)


@pytest.mark.parametrize(("clip_value", "expected_norm"), [(None, 1.0), (0.01, 0.01)])
def test_gradient_clipping_bfloat16(image_directory, tiny_models, clip_value, expected_norm):
    norms = []

    class GradientNormRecorder(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
            norms.append(torch.nn.utils.get_total_norm(gradients).item())

    settings = {"precision": "bf16-mixed", "gradient_clip_val": clip_value}
    fit_fine_tuner(
        tiny_models[1],
        image_directory,
        callbacks=[GradientNormRecorder()],
        trainer_settings=settings,
    )
    assert max(norms) == pytest.approx(expected_norm, rel=1e-3)


@pytest.mark.parametrize(("worker_count", "step"), [(0, 3), (0, 4), (1, 3), (1, 2)])
def test_resume_is_exact(image_directory, worker_count, step):
    backbone = save_timm_model(
        "model", "test_resnet", drop_rate=0.3, channels=[8] * 4, stem_width=4
    )
    settings = {"enable_checkpointing": True}
    is_mid_epoch = step % 3 != 0
    interval = {"every_n_train_steps": step} if is_mid_epoch else {"every_n_epochs": 1}
    checkpointer = ModelCheckpoint("saved", "{step}", save_top_k=-1, **interval)
    expected, _ = fit_fine_tuner(
        backbone, image_directory, epochs=3, callbacks=[checkpointer], trainer_settings=settings
    )
    data = ImageDataModule(image_directory, num_workers=worker_count)
    resumed, trainer = fit_fine_tuner(
        backbone, data, epochs=3, checkpoint=f"saved/step={step}.ckpt"
    )
    assert trainer.global_step == 9
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_resume_repeats_failed_step(image_directory, tiny_models):
    class FailureInjector(Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step == 4:
                raise MemoryError

    with pytest.raises(MemoryError):
        fit_fine_tuner(
            tiny_models[1],
            image_directory,
            epochs=3,
            callbacks=[FailureInjector(), OnExceptionCheckpoint(".")],
            trainer_settings={"enable_checkpointing": True},
        )
    resumed, _ = fit_fine_tuner(
        tiny_models[1], image_directory, epochs=3, checkpoint="on_exception.ckpt"
    )
    expected, _ = fit_fine_tuner(tiny_models[1], image_directory, epochs=3)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_checkpoint_as_resized_backbone(image_directory):
    backbone = save_timm_model(
        "model", "swin_tiny_patch4_window7_224", embed_dim=12, depths=[1] * 4, num_heads=[1] * 4
    )
    data = ImageDataModule(image_directory, max_train_samples=16)
    fit_fine_tuner(backbone, data, image_size=64)[1].save_checkpoint("small.ckpt")
    module, trainer = fit_fine_tuner("small.ckpt", data, image_size=96)
    trainer.save_checkpoint("large.ckpt")
    images = module.preprocessing(make_tinted_image(0, 99))[None]
    loaded = FineTuner.load_from_checkpoint("large.ckpt").eval()
    assert torch.equal(loaded(images), module.eval()(images))


def test_order_and_crops_vary_by_epoch(image_directory, tiny_models):
    crops = []
    labels = []

    class BatchRecorder(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_index):
            labels.append(batch[1])
            self.hook = module.backbone.register_forward_pre_hook(self.record_crops)

        def record_crops(self, backbone, args):
            crops.extend(image.numpy().tobytes() for image in args[0]["pixel_values"])
            self.hook.remove()

    fit_fine_tuner(
        tiny_models[1], image_directory, 2, callbacks=[BatchRecorder()], augment="strong"
    )
    assert len(set(crops)) > 0.8 * len(crops)
    assert not torch.equal(labels[0], labels[3])
    assert torch.cat(labels[3:]).bincount().tolist() == [16] * 3


def test_checkpoint_is_self_contained(image_directory):
    module, trainer = fit_fine_tuner(save_timm_model("model", "test_vit", depth=1), image_directory)
    trainer.save_checkpoint("run.ckpt")
    shutil.rmtree("model")
    loaded = FineTuner.load_from_checkpoint("run.ckpt", weights_only=True).eval()
    images = loaded.preprocessing(make_tinted_image(0, 99))[None]
    assert (loaded.classes, loaded.recipe) == (("ant", "bee", "cat"), module.recipe)
    assert loaded.preprocessing == module.preprocessing
    assert torch.equal(loaded(images), module.eval()(images))
    torch.testing.assert_close(load_backbone("run.ckpt")(images), module.features(images))


def test_class_mismatch(image_directory, tiny_models):
    module, trainer = fit_fine_tuner(tiny_models[1], image_directory)
    trainer.save_checkpoint("run.ckpt")
    other_data = ImageDataModule(write_class_directories(Path("other"), 10, ("ant", "cat", "dog")))
    with pytest.raises(ValueError, match="dog"):
        trainer.validate(module, other_data)
    with pytest.raises(ValueError, match="dog"):
        fit_fine_tuner(tiny_models[1], other_data, epochs=2, checkpoint="run.ckpt")
    create_quiet_trainer(max_epochs=1, accelerator="cpu").fit(module, other_data)
    assert module.classes == ("ant", "cat", "dog")
    assert module.recipe.frozen_accuracy is not None  # the head was reinitialized


def write_12_bit_images(root):
    for label, name in enumerate(("ant", "bee")):
        (root / name).mkdir(parents=True)
        for seed in range(10):
            pixels = np.asarray(make_tinted_image(label, seed).convert("L"), np.uint16) * 16
            Image.fromarray(pixels).save(root / name / f"{seed}.png")
    return root


@pytest.mark.parametrize("class_token", [True, False])
def test_checkpoint_metadata_round_trip(class_token):
    config = transformers.ViTConfig(
        image_size=32,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    transformers.ViTModel(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    data = ImageDataModule(write_12_bit_images(Path("data")))
    module = FineTuner("vit", data.num_classes)
    # Settings that differ from the pretrained model's can come only from the checkpoint.
    preprocessor = replace(module.preprocessing, std=(0.25,) * 3, max_aspect_ratio=None)
    settings = {"preprocessing": preprocessor.to_config(), "class_token": class_token}
    module.backbone.restore_checkpoint_settings(settings)
    trainer = create_quiet_trainer(max_epochs=1, accelerator="cpu")
    trainer.fit(module, data)
    trainer.save_checkpoint("run.ckpt")

    stored = torch.load("run.ckpt", weights_only=True)["fine_tuner"]
    assert stored["version"] == 4
    assert stored["backbone"] == settings
    assert stored["modality"] == {"name": "image", "bit_depth": 12}

    loaded = FineTuner.load_from_checkpoint("run.ckpt").eval()
    assert loaded.preprocessing == preprocessor
    assert loaded.backbone.uses_class_token is class_token
    assert loaded.metadata.modality.bit_depth == 12
    assert loaded.metadata == module.metadata
    images = preprocessor(data.splits.val.decode_sample(0))[None]
    assert torch.equal(loaded(images), module.eval()(images))


def test_later_checkpoint_version_raises(image_directory, tiny_models):
    fit_fine_tuner(tiny_models[1], image_directory)[1].save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt")
    checkpoint["fine_tuner"]["version"] += 1
    torch.save(checkpoint, "run.ckpt")
    with pytest.raises(ValueError, match=r"version 5.*Upgrade"):
        FineTuner.load_from_checkpoint("run.ckpt")


def test_two_processes(image_directory, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = run_python("-m", "tests.finetune.two_processes", image_directory)
    assert result.stdout.count("all checks passed") == 2


def test_weight_decay_follows_hparams(image_directory, tiny_models):
    module = FineTuner(tiny_models[0], 3, 32)
    module.hparams.weight_decay = 0.5
    trainer = create_quiet_trainer(max_steps=1, accelerator="cpu")
    trainer.fit(module, ImageDataModule(image_directory))
    assert {group["weight_decay"] for group in trainer.optimizers[0].param_groups} == {0.5}


def test_restored_recipe_clips_custom_optimizer(image_directory, tiny_models):
    class SGDFineTuner(FineTuner):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    fit_fine_tuner(tiny_models[0], image_directory)[1].save_checkpoint("model.ckpt")
    module = SGDFineTuner.load_from_checkpoint("model.ckpt")
    module.head.weight.data.normal_(0, 100)  # so that the gradient's norm is far above 1
    initial_weights = torch.nn.utils.parameters_to_vector(p.flatten() for p in module.parameters())
    trainer = create_quiet_trainer(max_steps=1, accelerator="cpu", limit_val_batches=0)
    trainer.fit(module, ImageDataModule(image_directory))
    final_weights = torch.nn.utils.parameters_to_vector(p.flatten() for p in module.parameters())
    assert (final_weights - initial_weights).norm().item() == pytest.approx(1.0, abs=1e-2)
