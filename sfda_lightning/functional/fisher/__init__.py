"""The mathematics of SFDA. docs/method.md states the formulas with the same symbols.

The entry point is ``classification``, which runs the passes of a variant: ``heldout`` (the default)
or ``published`` (the other two). Each fits a ``discriminant``. The default filters the samples in
``selection``, gets ``logits`` from ``leave_one_out`` or ``leave_group_out``, and confidences
from ``calibration`` and ``confmix``. ``multi_target`` handles regression and multi-label targets.
"""
