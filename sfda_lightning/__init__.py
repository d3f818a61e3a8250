"""Rank pretrained backbones with SFDA, and track the score during fine-tuning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sfda_lightning.version import __version__ as __version__

if TYPE_CHECKING:
    from sfda_lightning.auditing import Audit, audit
    from sfda_lightning.backbones import Backbone
    from sfda_lightning.callbacks import ReachabilityCallback, SFDACallback
    from sfda_lightning.comparison import Comparison, compare
    from sfda_lightning.metric import SFDAMetric
    from sfda_lightning.ranking.result import Ranking
    from sfda_lightning.ranking.triage import triage

# Imported lazily, so that `functional` and `sfda --help` import neither Lightning nor timm.
_MODULE_BY_NAME = {
    "Audit": "auditing",
    "Backbone": "backbones",
    "Comparison": "comparison",
    "Ranking": "ranking.result",
    "ReachabilityCallback": "callbacks",
    "SFDACallback": "callbacks",
    "SFDAMetric": "metric",
    "audit": "auditing",
    "compare": "comparison",
    "triage": "ranking.triage",
}
__all__ = [
    "Audit",
    "Backbone",
    "Comparison",
    "Ranking",
    "ReachabilityCallback",
    "SFDACallback",
    "SFDAMetric",
    "audit",
    "compare",
    "triage",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
