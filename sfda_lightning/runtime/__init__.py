"""Collectives, sampling, state isolation, fixed subsets and access to private library APIs."""
