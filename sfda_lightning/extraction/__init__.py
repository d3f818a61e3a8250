"""From samples and model names to features: decoding, forward passes and the cache.

``request.py`` defines the input and the output, and ``extractor.py`` the steps.
``sample_index.py`` prepares the samples, and ``runner.py`` runs one model on them.
"""
