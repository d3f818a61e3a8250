"""Train each learning rate until just after its warm-up, and finish only the best-scoring run."""

from lightning.pytorch import Callback, Trainer, seed_everything

from sfda_lightning import SFDACallback
from sfda_lightning.finetune import FineTuner, ImageDataModule

MAX_EPOCHS = 5
PAUSE_EPOCH = 2  # FineTuner warms up for 30% of a run, during which the ranking is unreliable
data = ImageDataModule("digits", batch_size=32, max_train_samples=160)


class PauseCallback(Callback):
    """Stop at `PAUSE_EPOCH`. Lowering `max_epochs` instead would also shorten the schedule."""

    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch + 1 == PAUSE_EPOCH


def fit_model(rate, *callbacks, checkpoint=None):
    seed_everything(0, verbose=False)
    model = FineTuner("convnext_atto", data.num_classes, image_size=32, learning_rate=rate)
    sfda_callback = SFDACallback(max_samples=200)
    trainer = Trainer(
        max_epochs=MAX_EPOCHS,
        devices=1,
        callbacks=[sfda_callback, *callbacks],
        enable_progress_bar=False,
    )
    trainer.fit(model, data, ckpt_path=checkpoint)
    return sfda_callback.history[-1]["score"], trainer.checkpoint_callback.best_model_path


# A paused run's printed findings describe its state near the peak learning rate.
paused_runs = {rate: fit_model(rate, PauseCallback()) for rate in (1e-5, 1e-4, 5e-4)}
best_rate = max(paused_runs, key=lambda rate: paused_runs[rate][0])
final_score, _ = fit_model(best_rate, checkpoint=paused_runs[best_rate][1])
for rate, (score, _) in paused_runs.items():
    print(f"rate {rate:.0e} after {PAUSE_EPOCH} epochs: score {score:.3f}")
print(f"rate {best_rate:.0e} after {MAX_EPOCHS} epochs: score {final_score:.3f}")
