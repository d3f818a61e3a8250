"""peft's LoRA layer, extended to any architecture. Importing this module needs the lora extra."""

import copy
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn


class LoraLayer(lora.Linear):
    """Replaces the weight W of a linear or convolution layer with W + BA, wherever W is read.

    peft's own layers add a second branch to the output. That cannot be merged if the layer
    standardizes W, as in BiT, and never runs if the parent reads W itself, as in BEiT.
    """

    base_layer: Any

    def __init__(self, base_layer: nn.Module, rank: int) -> None:
        # `lora_alpha=rank` sets the scale to 1, as `merge_adapters_in_checkpoint` assumes.
        super().__init__(base_layer, "default", lora.LoraConfig(), r=rank, lora_alpha=rank)

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        self.in_features = self.base_layer.weight[0].numel()  # a kernel is one row of W
        super().update_layer(*args, **kwargs)

    def get_delta_weight(self, adapter: str) -> Tensor:
        return super().get_delta_weight(adapter).view_as(self.base_layer.weight)

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight + self.get_delta_weight("default")

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if type(self.base_layer) is nn.Linear:  # the second branch needs no gradient of W + BA
            return super().forward(*args, **kwargs)
        layer = copy.copy(self.base_layer)  # other threads may be running the original
        vars(layer)["weight"] = self.weight
        return layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # the parent may read a setting, such as `stride`
            return getattr(super().__getattr__("base_layer"), name)
