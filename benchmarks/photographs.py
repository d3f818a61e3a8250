"""Generate class directories of photograph-sized JPEGs from smaller images."""

from collections import defaultdict

import numpy as np
from PIL import Image

MAX_CLASS_COUNT = 10
NOISE_STD = 4  # in gray levels; without noise the files would decode unrealistically fast


def write_photographs(source, output_directory, image_count, size=(1024, 768)):
    """Write ``image_count`` distinct JPEGs, from the class directories under ``source``.

    Each is an upscaled image of its class, with a random image pasted into one corner.
    """
    rng = np.random.default_rng(0)
    paths_by_class = defaultdict(list)
    for path in sorted(source.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
            paths_by_class[path.parent.name].append(path)
    classes = list(paths_by_class)[:MAX_CLASS_COUNT]
    if len(classes) < 2:
        raise SystemExit(
            "`source` must have at least 2 class directories of JPEG or PNG files, got "
            f"{len(classes)} in {source}."
        )
    noise = rng.normal(0, NOISE_STD, (size[1], size[0], 1)).round().astype(np.int16)
    for index in range(image_count):
        class_name = classes[index % len(classes)]
        paths = paths_by_class[class_name]
        path = paths[index // len(classes) % len(paths)]
        inset_path = rng.choice(paths_by_class[rng.choice(classes)])
        image = Image.open(path).convert("RGB").resize(size, Image.Resampling.BICUBIC)
        inset = Image.open(inset_path).convert("RGB").resize([side // 2 for side in size])
        image.paste(inset, tuple(int(rng.integers(2)) * side // 2 for side in size))
        pixels = (np.asarray(image) + np.roll(noise, index)).clip(0, 255).astype(np.uint8)
        class_directory = output_directory / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(class_directory / f"{index}.jpg", quality=90)
