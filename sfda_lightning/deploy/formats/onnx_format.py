"""Export an ONNX model that maps normalized images to logits or regression values."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.backbones.lora import merge_adapters
from sfda_lightning.deploy.formats.common import (
    check_outputs_match_model,
    make_normalized_example_images,
)
from sfda_lightning.finetune import FineTuner


class _NormalizedInputModel(nn.Module):
    def __init__(self, module: FineTuner) -> None:
        super().__init__()
        self.backbone = merge_adapters(module.backbone)
        self.head = module.head
        self.objective = module.objective

    def forward(self, pixel_values: Tensor) -> Tensor:
        batch = self.backbone.wrap_inputs_in_batch_dict(pixel_values)
        features = self.backbone.extract_features(batch)
        return self.objective(self.head(features))


def check_onnx_dependencies() -> None:
    missing = [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]
    if missing:
        raise ImportError(f"ONNX export needs the onnx extra: `pip install {' '.join(missing)}`.")


def write(module: FineTuner, metadata: dict[str, Any], path: Path) -> None:
    """Write the model with a dynamic batch size, and each ``metadata`` value as JSON."""
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    module.to(memory_format=torch.contiguous_format)
    try:
        program = torch.onnx.export(
            _NormalizedInputModel(module).eval(),
            (make_normalized_example_images(module, 2),),
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        fix = "Use its checkpoint" if module.backbone.is_user_module else "Export without `--onnx`"
        raise ValueError(f"Torch cannot write this model as ONNX ({cause}). {fix}.") from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace with local paths
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    program.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    images = make_normalized_example_images(module, 3)
    outputs = session.run(None, {"pixel_values": images.numpy()})[0]
    check_outputs_match_model(module, images, torch.from_numpy(outputs), "onnxruntime")
