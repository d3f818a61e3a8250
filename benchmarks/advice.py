"""Apply a finding's advice to a run's settings, from its text alone, as a user would."""

import re
from dataclasses import replace

from benchmarks.run_store import round_value

RATE_ADVICE = re.compile(
    r"(Divide|Multiply) the (backbone's |head's |)learning rate by (\d+)", re.IGNORECASE
)
STOP_ADVICE = re.compile(r"Stop at epoch (\d+)")
FIXED_CHANGES = {
    "BatchNorm layers in evaluation mode": {"frozen_batch_norm": True},
    "Keep the backbone frozen": {"frozen_backbone": True, "frozen_batch_norm": True},
    "unfreeze the backbone": {"frozen_backbone": False},
    "Sample every class equally often": {"balanced_sampling": True},
    # A check finds the shuffled labels, if there are any, and otherwise changes nothing.
    "Check that": {"label_noise": 0.0},
    "Keep the model as it was": {"epochs": 0},
}


def apply_advice(run, advice):
    """Return the settings of the rerun. Raise ``ValueError`` if no instruction is recognized."""
    settings = run["settings"]
    changes = {}
    for verb, part, number in RATE_ADVICE.findall(advice):
        factor = int(number) if verb.lower() == "multiply" else 1 / int(number)
        backbone_rate, head_rate = run["rates"]
        if part != "head's ":
            changes["learning_rate"] = round_value(backbone_rate * factor)
        if part != "backbone's ":
            changes["head_learning_rate"] = round_value(head_rate * factor)
    if match := STOP_ADVICE.search(advice):
        changes["stop_epoch"] = int(match[1])
    if "twice as long" in advice:
        changes["epochs"] = 2 * settings.epochs
    for phrase, fixed_changes in FIXED_CHANGES.items():
        if phrase in advice:
            changes |= fixed_changes
    if not changes:
        raise ValueError(f"No instruction is recognized in the advice {advice!r}.")
    return replace(settings, **changes)
