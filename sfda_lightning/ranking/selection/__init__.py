"""Compare models by their features: intervals, racing, short fine-tunes and ensembles."""
