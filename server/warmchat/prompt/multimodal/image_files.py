"""Reads a data URL's image as a viewer shows it: upright, in RGB, and on white."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from warmchat.data_urls import BadData, data_url_bytes
from warmchat.errors import first_line

# Chosen by signature, since a MIME type is often wrong. A phone's MPO file is a JPEG with extra data after it.
DECODERS = {
    rb"\x89PNG\r\n\x1a\n": PngImageFile,
    rb"\xff\xd8\xff": JpegImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"GIF8[79]a": GifImageFile,
}
OTHER_FORMATS = {
    rb"....ftypavi": "AVIF",
    rb"....ftyp(he|mif1|msf1)": "HEIC",
    rb"II\*\0|MM\0\*": "TIFF",
    rb"BM": "BMP",
    rb"%PDF": "PDF",
    rb"\s*<(\?xml|svg)": "SVG",
}
MAX_SIDE = 65535  # as in JPEG and GIF; resizing a longer PNG can take gigabytes, however thin it is
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImage(ValueError):
    """The message names the cause."""


def image_bytes(url: str) -> bytes:
    try:
        return data_url_bytes(url)
    except BadData as error:
        raise BadImage(f"{error}: expected a data URL, such as data:image/png;base64,iVBOR...") from None


def _decoder(file: bytes) -> type[ImageFile]:
    for signature, decoder in DECODERS.items():
        if re.match(signature, file, re.DOTALL):
            return decoder
    known = (name for signature, name in OTHER_FORMATS.items() if re.match(signature, file, re.DOTALL))
    found = next(known, "other data" if file else "an empty file")
    raise BadImage(f"expected a PNG, JPEG, WebP or GIF image, got {found}")


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise BadImage(f"the image has {width} x {height} pixels, and --max-image-pixels allows {max_pixels} in all")
    if max(width, height) > MAX_SIDE:
        raise BadImage(f"the image has {width} x {height} pixels, and a side may have at most {MAX_SIDE}")


def _exif_transpose(image: Image.Image) -> Image.Transpose | None:
    try:
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose EXIF is damaged in any way
        return None


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey to 8 bits. Pillow's own conversion clips, which turns nearly everything white."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _eight_bit_grey(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(layer, mask=layer)
    return background


@contextmanager
def _opened(file: bytes, max_pixels: int) -> Iterator[ImageFile]:
    """With only its header read. Whatever fails in the block is put down to the file."""
    decoder = _decoder(file)
    try:
        image = decoder(io.BytesIO(file))
        _check_size(*image.size, max_pixels)
        yield image
    except BadImage:
        raise
    except Image.DecompressionBombError:  # Pillow has a limit of its own for a GIF's frames
        raise BadImage(f"the image has too many pixels: --max-image-pixels allows {max_pixels}") from None
    except Exception as error:  # a damaged file raises whatever its parser does
        raise BadImage(f"the {decoder.format} image is damaged or cut short: {first_line(error)}") from error


def size_of(file: bytes, max_pixels: int) -> tuple[int, int]:
    """As it is stored, which may be on its side."""
    with _opened(file, max_pixels) as image:
        return image.size


def decode(file: bytes, max_pixels: int) -> Image.Image:
    """Decode an image file to RGB. An animation gives its first frame."""
    with _opened(file, max_pixels) as image:
        image.load()
        transpose, flat = _exif_transpose(image), _on_white(image)
    return flat if transpose is None else flat.transpose(transpose)
