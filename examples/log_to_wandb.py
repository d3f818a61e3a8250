"""Log both callbacks' curves to Weights & Biases. Drop `offline=True` to upload them."""

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.finetune import FineTuner, ImageDataModule

data = ImageDataModule("digits", batch_size=32, max_train_samples=300)
model = FineTuner("convnext_atto.d2_in1k", data.num_classes, image_size=32)
callback = SFDACallback()
logger = WandbLogger(project="sfda", offline=True)
trainer = Trainer(
    max_epochs=2, devices=1, callbacks=[callback, ReachabilityCallback()], logger=logger
)
trainer.fit(model, data)
print(f"frozen score {callback.frozen_score:.3f}")
