"""The ``Modality`` of images."""

from __future__ import annotations

import base64
import hashlib
import io
import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
from PIL import Image
from torch import Tensor

from sfda_lightning.data.matches import Matches
from sfda_lightning.data.modality import Fingerprint, Modality, Preprocessor
from sfda_lightning.modalities.image.bit_depth import measure_bit_depth
from sfda_lightning.modalities.image.downscaling import (
    downscale_image_per_preprocessor,
    get_min_jpeg_decode_size,
)
from sfda_lightning.modalities.image.masks import find_segmentation_mask_files
from sfda_lightning.modalities.image.pixels import (
    UNKNOWN_FORMAT_REASON,
    as_pil_image,
    is_image_file,
    open_image,
    scale_or_tag_image_bit_depth,
    was_decoded_at_reduced_size,
)
from sfda_lightning.modalities.image.similarity.near_duplicates import (
    make_thumbnail,
    match_thumbnails,
)

_PREVIEW_SIDE = 128


@dataclass(frozen=True)
class ImageModality(Modality):
    """Files and PIL images decode to 8-bit RGB. A dataset's arrays and tensors pass unchanged.

    Attributes:
        bit_depth: The number of bits that 16-bit images use. With None, each is measured alone.
    """

    bit_depth: int | None = None

    name = "image"
    plural_noun = "images"
    input_keys = ("pixel_values",)
    unknown_format_reason = UNKNOWN_FORMAT_REASON
    prior_path = Path(__file__).with_name("prior.json")

    def decode_sample(self, source: Any, min_side: int | None = None) -> Any:
        """With ``min_side``, a JPEG file may be reduced until its shorter side is that long."""
        if isinstance(source, str | Path):
            return open_image(Path(source), self.bit_depth, min_side)
        return scale_or_tag_image_bit_depth(source, self.bit_depth)

    def decode_variants(
        self, source: Any, consumers: Sequence[Preprocessor | Fingerprint]
    ) -> list[Any]:
        min_sides = [get_min_jpeg_decode_size(consumer) for consumer in consumers]
        variants: dict[int, Any] = {}
        image = None
        for min_side in sorted(set(min_sides), key=lambda side: side or math.inf):
            if image is None or was_decoded_at_reduced_size(image):
                image = self.decode_sample(source, min_side)
            indices = [index for index, side in enumerate(min_sides) if side == min_side]
            downscaled = downscale_image_per_preprocessor(
                image, [consumers[index] for index in indices]
            )
            variants.update(zip(indices, downscaled, strict=True))
        return [variants[index] for index in range(len(consumers))]

    def compute_digest(self, sample: Any) -> str:
        if isinstance(sample, Image.Image):
            layout = f"{sample.size}"
            content = sample.tobytes()
        elif isinstance(sample, Tensor):
            layout = f"{sample.shape}{sample.dtype}"
            values = sample.detach().cpu().contiguous().flatten()
            content = values.view(torch.uint8).numpy().tobytes()
        else:
            array = np.asarray(sample)
            layout = f"{array.shape}{array.dtype}"
            content = array.tobytes()
        return hashlib.sha256(layout.encode() + content).hexdigest()[:32]

    def compute_signature(self, sample: Any) -> Tensor | None:
        return make_thumbnail(sample)

    def find_duplicates(self, signatures: list[Tensor]) -> Tensor:
        return self.match_signatures(signatures).pairs

    def match_signatures(self, signatures: list[Tensor]) -> Matches:
        return match_thumbnails(torch.stack(signatures))

    def compute_coarse_content(self, signature: Tensor) -> Tensor:
        """Return the mean colors of an 8 × 8 grid over the whole frame."""
        return torch.nn.functional.adaptive_avg_pool2d(signature / 255, 8).flatten()

    def render_preview(self, sample: Any) -> str:
        preview = as_pil_image(sample).copy()
        preview.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        content = io.BytesIO()
        preview.save(content, "JPEG", quality=90)
        return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"

    def is_sample_file(self, path: Path) -> bool:
        return is_image_file(path)

    def find_auxiliary_files(self, paths: list[Path], root: Path) -> dict[Path, str]:
        return dict.fromkeys(find_segmentation_mask_files(paths, root), "a mask")

    def calibrate_decoding(self, sources: Sequence[Any]) -> ImageModality:
        return ImageModality(measure_bit_depth(sources))

    def match_training_decoding(self, trained: Modality, has_files: bool) -> Modality:
        # A dataset may hold 8-bit values in wider integers.
        return self if self.bit_depth == 8 and not has_files else trained

    def describe_decoding_settings(self) -> list[str]:
        return [f"Pixels: 16-bit, scaled from {self.bit_depth} bits"] if self.bit_depth else []

    def get_decoding_settings(self) -> dict[str, Any]:
        return asdict(self)

    def get_cache_key(self) -> Hashable:
        return self.name, self.bit_depth, PIL.__version__, torchvision.__version__
