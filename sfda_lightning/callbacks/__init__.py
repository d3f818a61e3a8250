"""Lightning callbacks that measure training without changing it."""

from sfda_lightning.callbacks.reachability import ReachabilityCallback
from sfda_lightning.callbacks.sfda import SFDACallback

__all__ = ["ReachabilityCallback", "SFDACallback"]
