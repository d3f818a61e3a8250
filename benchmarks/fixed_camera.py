"""Generated datasets in which every image is a separate exposure, so that none is a copy.

Each generator takes photographs and a random generator, and returns one image with its target.
"""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance

from sfda_lightning.data import LabeledDataset

SIDE = 160


def add_sensor_noise(image, rng):
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.95, 1.05))
    pixels = rng.normal(np.array(image), 4)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_scratch(photo, rng, probability=0.5):
    image = photo.copy()
    is_defective = rng.random() < probability
    if is_defective:
        start = rng.uniform(0, SIDE, 2)
        ImageDraw.Draw(image).line((*start, *(start + rng.normal(0, 15, 2))), "white", 2)
    return image, int(is_defective)


def generate_scratched_part(photos, rng):
    return draw_scratch(photos[0], rng)


def generate_rarely_scratched_part(photos, rng):
    return draw_scratch(photos[1], rng, 0.05)


def generate_displaced_part(photos, rng):
    image, label = draw_scratch(photos[2], rng)
    offset = rng.integers(-6, 7, 2).tolist()
    return image.rotate(rng.uniform(-4, 4), Image.Resampling.BILINEAR, translate=offset), label


def generate_one_of_eight_parts(photos, rng):
    return draw_scratch(photos[rng.integers(8)], rng, 0.3)


def generate_one_of_forty_parts(photos, rng):
    return draw_scratch(photos[rng.integers(40)], rng)


def generate_scanned_form(photos, rng):
    image = Image.new("RGB", (SIDE, SIDE), "white")
    draw = ImageDraw.Draw(image)
    for top in range(10, SIDE - 20, 24):
        draw.rectangle((10, top, SIDE - 10, top + 18), outline="black")
        draw.text((14, top + 3), str(rng.integers(10**6)), "navy")
    label = int(rng.integers(3))
    draw.text((SIDE - 30, 13 + 24 * label), "X", "black")
    return image.rotate(rng.normal(0, 0.5), Image.Resampling.BILINEAR, fillcolor="white"), label


def generate_gauge(photos, rng):
    image = photos[3].copy()
    draw = ImageDraw.Draw(image)
    draw.ellipse((20, 20, SIDE - 20, SIDE - 20), "ivory", "black", 3)
    degrees = float(rng.integers(270))
    tip = SIDE / 2 + 50 * np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    draw.line((SIDE / 2, SIDE / 2, *tip), "red", 4)
    return image, [degrees]


def generate_assembly(photos, rng):
    image = photos[4].copy()
    is_present = rng.random(5) < 0.5
    for index in is_present.nonzero()[0]:
        left, top = 10 + 28 * index, 20 + 25 * index
        ImageDraw.Draw(image).rectangle((left, top, left + 18, top + 18), "yellow", "black")
    return image, is_present.astype(float).tolist()


GENERATORS = {
    "one part, half scratched": (generate_scratched_part, "classification"),
    "one part, 5% scratched": (generate_rarely_scratched_part, "classification"),
    "one part, shifted and rotated": (generate_displaced_part, "classification"),
    "8 parts": (generate_one_of_eight_parts, "classification"),
    "40 parts": (generate_one_of_forty_parts, "classification"),
    "scanned forms": (generate_scanned_form, "classification"),
    "a gauge, regression": (generate_gauge, "regression"),
    "an assembly, five labels": (generate_assembly, "multilabel"),
}


def generate_dataset(name, photos, image_count, rng):
    generate_image, task = GENERATORS[name]
    photos = [photo.resize((SIDE, SIDE)) for photo in photos]
    images, targets = zip(*(generate_image(photos, rng) for _ in range(image_count)), strict=True)
    images = [add_sensor_noise(image, rng) for image in images]
    targets = torch.tensor(targets)
    class_count = int(targets.max()) + 1 if task == "classification" else targets.shape[1]
    classes = tuple(map(str, range(class_count)))
    return LabeledDataset(images, torch.arange(image_count), targets, classes, task=task)
