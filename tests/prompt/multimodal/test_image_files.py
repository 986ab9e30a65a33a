import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.support.vision import noise, saved
from warmchat.prompt.multimodal.image_files import BadImage, decode, image_bytes

LIMIT = 1_000_000
RED, GREEN, BLUE, BLACK, WHITE, GREY = (255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255), (128,) * 3
KINDS = ["PNG", "JPEG", "WEBP", "GIF"]


def quarters(*colours, dtype=np.uint8):
    """Top left, top right, bottom left, bottom right."""
    grid = np.array([colours[:2], colours[2:]], dtype)
    return Image.fromarray(grid.repeat(16, axis=0).repeat(32, axis=1))


def assert_shows(file, colours, size=(64, 32)):
    image = decode(file, LIMIT)
    assert (image.mode, image.size) == ("RGB", size)
    centres = [image.getpixel((size[0] * x // 4, size[1] * y // 4)) for y in (1, 3) for x in (1, 3)]
    np.testing.assert_allclose(centres, colours, atol=8)


FLAG = quarters(RED, GREEN, BLUE, BLACK)
LATER_FRAME = {"save_all": True, "append_images": [quarters(WHITE, WHITE, WHITE, RED)]}


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *((kind, "RGB", {}) for kind in KINDS),
        *((kind, "RGB", LATER_FRAME) for kind in ("PNG", "MPO", "WEBP", "GIF")),
        ("PNG", "P", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"exif": b"Exif\0\0not a directory"}),
        ("PNG", "RGB", {"exif": b"Exif\0\0not a directory"}),
        ("WEBP", "RGB", {"lossless": True}),
    ],
)
def test_each_way_of_saving_shows_the_first_frame_in_its_colours(kind, mode, options):
    assert_shows(saved(FLAG.convert(mode), kind, **options), [RED, GREEN, BLUE, BLACK])


def test_data_behind_a_photo_is_ignored():
    assert_shows(saved(FLAG, "JPEG") + b"\0\0\0\x18ftypmp42 a motion photo's film", [RED, GREEN, BLUE, BLACK])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "shown"),
    [
        (0, [RED, GREEN, BLUE, BLACK]),
        (2, [GREEN, RED, BLACK, BLUE]),
        (3, [BLACK, BLUE, GREEN, RED]),
        (4, [BLUE, BLACK, RED, GREEN]),
        (5, [RED, BLUE, GREEN, BLACK]),
        (6, [BLUE, RED, BLACK, GREEN]),
        (7, [BLACK, GREEN, BLUE, RED]),
        (8, [GREEN, BLACK, RED, BLUE]),
    ],
)
def test_a_photo_is_turned_as_its_exif_says(kind, orientation, shown):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_shows(saved(FLAG, kind, exif=exif), shown, (32, 64) if orientation > 4 else (64, 32))


CLEAR = quarters((0, 0, 0, 0), (0, 0, 0, 127), (0, 0, 0, 255), (255, 255, 255, 255))
DEEP = quarters(65535, 32900, 0, 300, dtype=np.uint16)


@pytest.mark.parametrize(
    ("image", "kind", "options", "shown"),
    [
        (CLEAR, "PNG", {}, [WHITE, GREY, BLACK, WHITE]),
        (CLEAR, "WEBP", {}, [WHITE, GREY, BLACK, WHITE]),
        (CLEAR.convert("LA"), "PNG", {}, [WHITE, GREY, BLACK, WHITE]),
        (CLEAR.quantize(), "PNG", {}, [WHITE, GREY, BLACK, WHITE]),
        (FLAG, "PNG", {"transparency": BLACK}, [RED, GREEN, BLUE, WHITE]),
        (FLAG.convert("P"), "GIF", {"transparency": 0}, [RED, GREEN, BLUE, WHITE]),
        (quarters(255, 128, 0, 0), "JPEG", {}, [WHITE, GREY, BLACK, BLACK]),
        (quarters(255, 0, 0, 255).convert("1"), "PNG", {}, [WHITE, BLACK, BLACK, WHITE]),
        (DEEP, "PNG", {}, [WHITE, GREY, BLACK, BLACK]),
        (DEEP, "PNG", {"transparency": 300}, [WHITE, GREY, BLACK, WHITE]),
    ],
)
def test_transparency_shows_white_and_greys_keep_their_level(image, kind, options, shown):
    assert_shows(saved(image, kind, **options), shown)


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_refused(kind):
    file = saved(noise(64, 64), kind)
    for length in (16, 60, len(file) // 2, len(file) - 40):
        with pytest.raises(BadImage, match="cut short"):
            decode(file[:length], LIMIT)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (saved(FLAG, "BMP"), "BMP"),
        (saved(FLAG, "TIFF"), "TIFF"),
        (saved(FLAG, "EPS"), "other data"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"<svg/>", "SVG"),
        (b"", "an empty file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name(file, name):
    with pytest.raises(BadImage, match=f"expected a PNG, JPEG, WebP or GIF image, got {name}"):
        decode(file, LIMIT)


@pytest.mark.parametrize("kind", KINDS)
def test_pixels_are_counted_before_any_is_decoded(kind, monkeypatch):
    file = saved(FLAG, kind)
    assert decode(file, 64 * 32).size == (64, 32)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(BadImage, match="64 x 32 pixels, and --max-image-pixels allows 2047"):
        decode(file, 64 * 32 - 1)


@pytest.mark.parametrize(
    ("size", "cause"), [((60_000, 60_000), "--max-image-pixels"), ((900_000, 1), "a side may have at most 65535")]
)
def test_a_small_file_that_claims_a_huge_size_is_refused(size, cause):
    file = saved(FLAG)
    header = b"IHDR" + struct.pack(">II", *size) + file[24:29]
    with pytest.raises(BadImage, match=cause):
        decode(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:], LIMIT)


def test_a_data_url_may_be_spelled_as_any_tool_spells_it():
    file = bytes(range(256))
    plain = base64.b64encode(file).decode()
    bodies = [
        plain,
        plain.rstrip("="),
        quote(plain, safe=""),
        base64.urlsafe_b64encode(file).decode(),
        " " + base64.encodebytes(file).decode().replace("\n", "\r\n"),
    ]
    for header in ("data:image/png;base64", "DATA:text/plain;charset=utf-8;BASE64", "data:;base64"):
        assert [image_bytes(f"{header},{body}") for body in bodies] == [file] * len(bodies)
    assert image_bytes(f"data:image/png,{quote(file)}") == file


@pytest.mark.parametrize("url", ["data:image/png;base64", "data:;base64,AAAAA", "data:;base64,AA*A", "data:;base64,é"])
def test_a_damaged_data_url_is_refused(url):
    with pytest.raises(BadImage, match="data URL"):
        image_bytes(url)
