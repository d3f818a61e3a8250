"""Checks on features and targets, and the class statistics that every measure starts from."""
