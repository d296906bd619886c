"""Opens images as a person sees them.

A registered model carries a copy of this file, so that serving sees what training saw. It imports nothing of
nbfinetune.
"""

import base64
import io
from typing import Any

from PIL import Image, ImageOps

MOST_PIXELS = 80_000_000  # a decoded image of this size takes a quarter of a gigabyte
_THUMBNAIL = 160


def open_image(content: bytes) -> Image.Image:
    """In RGB, upright, and on white where it is transparent. Raises ValueError with the reason."""
    try:
        opened = Image.open(
            io.BytesIO(content), formats=["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF"]
        )
        if opened.width * opened.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError:
        raise ValueError(f"it has over {MOST_PIXELS:,} pixels. Scale it down") from None
    except Image.UnidentifiedImageError:
        raise ValueError("it is not an image in a known format. Save it as JPEG or PNG") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"it is damaged ({error}). Save or copy it again") from None
    if image.mode == "F" or image.mode.startswith("I"):  # converting would clip at 255
        top: Any = (image := image.convert("F")).getextrema()[1]
        white = next(limit for limit in (1 if opened.mode == "F" else 65535, 255, 65535, top) if limit >= top)
        image = image.point(lambda value: value * (255 / white) + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def from_data_uri(uri: str) -> bytes:
    try:
        return base64.b64decode(uri.partition(";base64,")[2])
    except ValueError:
        raise ValueError("its `data:` address is not valid base64") from None


def as_data_uri(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def encoded(image: Image.Image) -> bytes:
    """Without loss, and with its rotation."""
    upright, file = ImageOps.exif_transpose(image), io.BytesIO()
    upright.save(file, "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF")
    return file.getvalue()


def thumbnail(image: Image.Image, size: int = _THUMBNAIL) -> str:
    small, file = image.copy(), io.BytesIO()
    small.thumbnail((size, size))
    small.save(file, "JPEG", quality=80)
    return as_data_uri(file.getvalue(), "jpeg")
