# Logs to Weights & Biases. Run `wandb login` first, or set WANDB_MODE=offline.
seed_everything: 0
model:
  backbone: convnext_atto.d2_in1k
  image_size: 64
data:
  path: digits
  batch_size: 32
trainer:
  max_epochs: 3
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: sfda
sfda:
  log_images: false # true uploads the hardest samples' images
