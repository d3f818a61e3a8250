# Every GPU of a machine. For several machines, set num_nodes and start it with srun or torchrun.
seed_everything: 0
model:
  backbone: resnet50.a1_in1k
data:
  path: digits
  batch_size: 64 # for each GPU
trainer:
  accelerator: gpu
  devices: auto
  num_nodes: 1
  strategy: ddp
  max_epochs: 10
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: .
