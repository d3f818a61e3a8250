"""Figures of runs and rankings, with captions generated from the plotted values."""
