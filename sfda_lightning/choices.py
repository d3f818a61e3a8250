"""Option values and their validation. Imports no torch, so that argument parsing is fast."""

from typing import Literal, get_args

Variant = Literal["heldout", "released", "paper"]
PaperRule = Literal["within", "between", "sigmoid"]
Task = Literal["classification", "regression", "multilabel"]
BatchNormMode = Literal["train", "frozen"]
Augment = Literal["auto", "none", "light", "strong"]
ClassWeight = Literal["auto", "none", "balanced"]
TrainMode = Literal["full", "lora", "head"]
OptimizerName = Literal["adamw", "sgd"]
Crop = Literal["none", "model"]
EnsembleRule = Literal["greedy", "complementarity", "top"]
Precision = Literal["auto", "32-true", "16-mixed", "bf16-mixed"]  # Lightning's names

METRIC_NAMES: dict[Task, str] = {
    "classification": "accuracy",
    "multilabel": "mean_average_precision",
    "regression": "r2",
}
REFERENCE_EPOCH_COUNT = 6  # of the full fine-tunes that a short one's cost is compared with
AUDIT_MODEL = "mobilenetv3_large_100.ra_in1k"


def check_choice(name: str, value: object, literal_type: object) -> None:
    choices = get_args(literal_type)
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise ValueError(f"`{name}` must be positive, got {value!r}.")
