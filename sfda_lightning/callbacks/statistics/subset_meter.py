"""The reachability quantities that need losses and gradients on the fixed subset."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import LightningModule

from sfda_lightning.callbacks.statistics.gradients import (
    estimate_fisher_diagonal,
    estimate_gradient_noise,
)
from sfda_lightning.callbacks.statistics.information import compute_weight_information_metrics
from sfda_lightning.callbacks.statistics.optimizers import OptimizerMonitor
from sfda_lightning.callbacks.statistics.training_subset import TrainingSubset
from sfda_lightning.callbacks.statistics.trajectory import get_trainable_parameters
from sfda_lightning.records import Point


@dataclass(frozen=True)
class SubsetMeter:
    """Measures on all processes together. ``batch_size`` is the total over them."""

    subset: TrainingSubset
    gradient_samples: int
    prior_width: float
    beta: float
    batch_size: int

    def add_metrics(
        self,
        values: dict[str, float],
        module: LightningModule,
        monitor: OptimizerMonitor,
        history: list[Point],
    ) -> None:
        """Add to ``values``, which has ``distance``, in place: a failure keeps earlier ones."""
        subset = self.subset
        optimizers = module.trainer.optimizers
        run_on_all = subset.runner.collectives.run_and_sync_errors_across_ranks
        with subset.runner.isolate_module(module) as model:
            outputs = subset.compute_outputs(model)
            if not outputs.values.isfinite().all():
                raise ValueError("The outputs contain NaN or inf: the model has diverged.")
            loss = subset.objective.compute_per_sample_losses(*outputs).mean().item()
            penalty = run_on_all(lambda: monitor.compute_weight_decay_penalty(optimizers))
            values.update(loss=loss, potential=loss + penalty)

            parameters = get_trainable_parameters(model)
            fisher = estimate_fisher_diagonal(
                subset, model, parameters, outputs, self.gradient_samples
            )
            prior = self.prior_width, self.beta
            values |= run_on_all(
                partial(
                    compute_weight_information_metrics, fisher, values["distance"], loss, *prior
                )
            )
            del fisher
            noise_sample_count = max(2, self.gradient_samples // 2)
            noise = estimate_gradient_noise(subset, model, parameters, outputs, noise_sample_count)
            weight_count = sum(parameter.numel() for parameter in parameters)
            originals: dict[Any, Any] = dict(
                zip(model.parameters(), module.parameters(), strict=True)
            )
            optimized_parameters = [originals[parameter] for parameter in parameters]

        rates = monitor.pop_mean_learning_rates(optimizers, optimized_parameters)
        values["gradient_variance"] = max(0.0, noise.sum().item()) / weight_count
        if monitor.outside_theory:
            return
        weighted_noise = (torch.tensor(rates, dtype=noise.dtype) @ noise).item()
        batch_size = self.batch_size * module.trainer.accumulate_grad_batches
        values["temperature"] = max(0.0, weighted_noise) / weight_count / (2 * batch_size)
        points = [point for point in [*history, values] if "temperature" in point]
        mean_temperature = fmean(point["temperature"] for point in points)
        if mean_temperature > 0:
            potential_drop = points[0]["potential"] - values["potential"]
            values["static_exponent"] = potential_drop / (2 * mean_temperature)
