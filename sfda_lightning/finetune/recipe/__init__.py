"""The choice of a run's initial head, BatchNorm mode and learning rates."""
