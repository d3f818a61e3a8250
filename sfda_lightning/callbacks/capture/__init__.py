"""Extract features, logits and labels from a user's model without affecting its training."""
