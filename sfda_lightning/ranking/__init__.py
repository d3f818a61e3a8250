"""Rank pretrained models for a dataset.

`triage.py` ranks models and `feature_files.py` ranks saved features. Both return the `Ranking` of
`result.py`, with text from `advice.py`. `selection/` scores and compares the models' features.

Nothing is imported here, so that `sfda score` does not import timm.
"""
