"""The training step, and its batches, loss, metric and checkpoint metadata."""
