"""Statistics that the callbacks compute from features, gradients and weights."""
