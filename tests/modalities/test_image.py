from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from sfda_lightning.data import read_data
from sfda_lightning.modalities.image.decoder import scale_to_uint8
from sfda_lightning.modalities.image.modality import ImageModality
from sfda_lightning.modalities.image.pixels import UnreadableSampleError, as_pil_image, open_image
from tests.helpers import make_tinted_image
from tests.modalities.image_files import make_mistyped_exif, save_16_bit_png

COLOR_IMAGE = make_tinted_image(0, 0)
GRAY_IMAGE = COLOR_IMAGE.convert("L")
GRAY_PIXELS = np.asarray(GRAY_IMAGE)


def save_with_exif_rotation(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    COLOR_IMAGE.rotate(90, expand=True).save(path, exif=exif)


def save_black_on_transparent(path):
    black = Image.new("L", GRAY_IMAGE.size)
    alpha = GRAY_IMAGE.point(lambda value: 255 - value)
    Image.merge("RGBA", [black, black, black, alpha]).save(path)


def save_white_on_transparent(path):
    white = Image.new("L", GRAY_IMAGE.size, 255)
    Image.merge("LA", [white, GRAY_IMAGE]).save(path)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("gray.png", GRAY_IMAGE.save, GRAY_IMAGE),
        ("palette.png", COLOR_IMAGE.quantize().save, COLOR_IMAGE.quantize()),
        ("cmyk.tif", COLOR_IMAGE.convert("CMYK").save, COLOR_IMAGE),
        ("opaque.png", COLOR_IMAGE.convert("RGBA").save, COLOR_IMAGE),
        ("transparent_black.png", save_black_on_transparent, GRAY_IMAGE),
        ("transparent_white.png", save_white_on_transparent, GRAY_IMAGE),
        ("16_bit.png", Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257).save, GRAY_IMAGE),
        ("float.tif", Image.fromarray(GRAY_PIXELS.astype(np.float32) / 255).save, GRAY_IMAGE),
        ("rotated.png", save_with_exif_rotation, COLOR_IMAGE),
    ],
)
def test_open_image_modes(tmp_path, name, save, expected):
    save(tmp_path / name)
    np.testing.assert_array_equal(open_image(tmp_path / name), expected.convert("RGB"))


def test_open_image_error_reasons(tmp_path):
    COLOR_IMAGE.save("valid.png")
    (tmp_path / "partial.png").write_bytes((tmp_path / "valid.png").read_bytes()[:500])
    (tmp_path / "text.jpg").write_text("hello")
    Image.new("1", (9000, 9000)).save("huge.png")
    expected_reasons = {
        "partial.png": "truncated",
        "text.jpg": "not an image",
        "missing.png": "No such",
        "huge.png": "limit",
    }
    for name, reason in expected_reasons.items():
        with pytest.raises(UnreadableSampleError, match=reason):
            open_image(tmp_path / name)


def test_as_pil_image_input_types():
    pixels = np.array(COLOR_IMAGE)
    channels_first = torch.from_numpy(pixels).permute(2, 0, 1)
    for image in (pixels, channels_first, channels_first / 255):
        np.testing.assert_array_equal(as_pil_image(image), pixels)
    with pytest.raises(ValueError, match="normalization"):
        as_pil_image(channels_first / 128 - 1)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
@pytest.mark.parametrize("image", [GRAY_IMAGE, COLOR_IMAGE], ids=["gray", "color"])
def test_bit_depth_shared_across_dataset(image, bit_depth):
    originals = {"bright": np.asarray(image), "dark": np.asarray(image) // 8}
    high_depth = {
        name: pixels.astype(np.uint16) << (bit_depth - 8) for name, pixels in originals.items()
    }
    for name, pixels in high_depth.items():
        save_16_bit_png(pixels, f"data/{name}/1.png")
    for data in ("data", [(pixels, name) for name, pixels in high_depth.items()]):
        dataset = read_data(data).train
        for index, expected in enumerate(originals.values()):
            actual = as_pil_image(dataset[index][0])
            np.testing.assert_array_equal(actual, Image.fromarray(expected).convert("RGB"))


@pytest.mark.parametrize("outlier", ["saturated_region", "hot_region", "full_range"])
@pytest.mark.parametrize("image_count", [3, 30])
def test_outlier_does_not_rescale_other_images(outlier, image_count):
    ten_bit = GRAY_PIXELS.astype(np.uint16) << 2
    for index in range(1, image_count):
        save_16_bit_png(ten_bit, f"data/{index % 2}/{index}.png")
    pixels = ten_bit << 6 if outlier == "full_range" else ten_bit.copy()
    if outlier == "saturated_region":
        pixels[:8] = 65535
    elif outlier == "hot_region":
        pixels[0, :5] = 50000
    save_16_bit_png(pixels, "data/0/0.png")
    dataset = read_data("data").train
    for index in range(image_count):  # the outlier stays usable too
        np.testing.assert_array_equal(np.asarray(dataset[index][0])[8:, :, 0], GRAY_PIXELS[8:])


@pytest.mark.parametrize("band_count", [1, 2, 3, 4])
def test_12_bit_file_without_calibration(band_count):
    expected = COLOR_IMAGE if band_count > 2 else GRAY_IMAGE
    pixels = np.asarray(expected).astype(np.uint16) << 4
    if band_count in (2, 4):
        pixels = np.dstack([pixels, np.full(GRAY_PIXELS.shape, 65535)])
    save_16_bit_png(pixels, "image.png")
    np.testing.assert_array_equal(open_image(Path("image.png")), expected.convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    COLOR_IMAGE.save("valid.png", exif=exif)
    COLOR_IMAGE.save("valid.tif", exif=exif, compression="tiff_lzw")
    COLOR_IMAGE.save("mistyped.png", exif=make_mistyped_exif(orientation))
    expected = ImageOps.exif_transpose(Image.open("valid.png"))
    for name in ("valid.png", "valid.tif", "mistyped.png"):
        decoded = open_image(Path(name))
        np.testing.assert_array_equal(decoded, expected)
        np.testing.assert_array_equal(ImageModality().decode_sample(decoded), expected)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("name", ["image.jpg", "image.png", "image.webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not a directory", make_mistyped_exif(6)[:15]])
def test_unparsable_exif_is_ignored(name, exif):
    COLOR_IMAGE.save(name, exif=exif)
    np.testing.assert_array_equal(open_image(Path(name)), Image.open(name).convert("RGB"))


@pytest.mark.parametrize("mode", ["RGBX", "RGBA", "LA"])
def test_extra_band_is_rejected(mode):
    bands = [*COLOR_IMAGE.split()[: len(mode) - 1], GRAY_IMAGE]
    image = Image.merge(mode, bands)
    image.save("image.tif")
    with pytest.raises(UnreadableSampleError, match=f"{len(mode)} bands"):
        open_image(Path("image.tif"))
    with pytest.raises(UnreadableSampleError, match=f"{len(mode)} bands"):
        as_pil_image(np.dstack(bands))


def test_alpha_band_is_composited():
    pixels = np.array(COLOR_IMAGE.convert("RGBA"))
    pixels[:8, :, 3] = 0
    Image.fromarray(pixels).save("image.tif")
    expected = np.array(COLOR_IMAGE)
    expected[:8] = 255
    np.testing.assert_array_equal(open_image(Path("image.tif")), expected)
    np.testing.assert_array_equal(as_pil_image(pixels), expected)


@pytest.mark.parametrize("is_thumbnail", [False, True])
def test_further_tiff_page(is_thumbnail):
    with TiffImagePlugin.AppendingTiffWriter("image.tif", new=True) as file:
        COLOR_IMAGE.save(file, "TIFF")
        file.newFrame()
        tags = {ExifTags.Base.NewSubfileType: int(is_thumbnail)}
        GRAY_IMAGE.reduce(2).save(file, "TIFF", tiffinfo=tags)
    if is_thumbnail:
        np.testing.assert_array_equal(open_image(Path("image.tif")), COLOR_IMAGE)
    else:
        with pytest.raises(UnreadableSampleError, match="2 pages"):
            open_image(Path("image.tif"))


def test_bright_outlier_keeps_its_contrast():
    pixels = np.linspace(1100, 2000, 64).astype(np.uint16).reshape(8, 8)
    assert (scale_to_uint8(pixels, bit_depth=10) == pixels >> 3).all()
