"""The callbacks' outputs: loggers, checkpoint state, run records and W&B."""
