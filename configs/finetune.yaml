# A quick run on a CPU: sfda fit --config configs/finetune.yaml
# For your own images, add --data.path DIRECTORY.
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
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: .
