"""Rank backbones, then fine-tune the best. Replace "digits" with your image directory."""

from lightning.pytorch import Trainer

from sfda_lightning import SFDACallback, triage
from sfda_lightning.finetune import FineTuner, ImageDataModule

ranking = triage("digits", ["mobilenetv3_small_100", "convnext_atto"], image_size=32)
print(ranking)

data = ImageDataModule("digits", batch_size=32, max_train_samples=300)
model = FineTuner(ranking.best.model, data.num_classes, image_size=32)
trainer = Trainer(max_epochs=2, devices=1, callbacks=[SFDACallback()])
trainer.fit(model, data)
print(f"final score {trainer.callback_metrics['sfda/score']:.3f}")
