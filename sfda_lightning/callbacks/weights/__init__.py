"""The effective weights that a module's layers apply, under adapters and pruning."""
