"""Add the callback to a custom LightningModule and Trainer."""

import lightning.pytorch as pl
import timm
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset, random_split

from sfda_lightning import SFDACallback


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model("convnext_atto", pretrained=True, num_classes=10, in_chans=1)

    def training_step(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-4)


pl.seed_everything(0)
digits = load_digits()
images = interpolate(torch.tensor(digits.images).float()[:, None] / 8 - 1, size=32, mode="bilinear")
train, val = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.7, 0.3])

callback = SFDACallback()
trainer = pl.Trainer(max_epochs=2, devices=1, callbacks=[callback])
trainer.fit(Classifier(), DataLoader(train, 64, shuffle=True), DataLoader(val, 128))
for point in callback.history:
    print(f"epoch {point['epoch']:.0f}: score {point['score']:.3f}")
