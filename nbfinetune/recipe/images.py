"""Images that the user holds in Python: a PIL image, bytes, or a path."""

import os
import re
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError

_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|BM|II\*|MM\x00\*|RIFF....WEBP|....ftypavif", re.DOTALL)


def image_bytes(value: Any) -> bytes | None:
    """None for any other kind of value."""
    if hasattr(value, "getexif") and hasattr(value, "mode"):
        from nbfinetune.pictures import encoded

        return encoded(value)
    is_binary = isinstance(value, bytes | bytearray | memoryview)
    return bytes(value) if is_binary and _SIGNATURE.match(bytes(value[:16])) else None


def checked_image(value: Any, key: str) -> bytes:
    """The content of one that was given by itself."""
    from nbfinetune.pictures import from_data_uri, open_image

    try:
        if isinstance(value, str) and value.startswith("data:"):
            content = from_data_uri(value)
        elif isinstance(value, str | os.PathLike):
            content = Path(value).expanduser().read_bytes()
        elif (content := image_bytes(value) or b"") == b"":
            raise ValueError("it must be a file's path, a PIL image or an image file's bytes")
        open_image(content)
    except (OSError, ValueError) as error:
        name = str(value)[:200] if isinstance(value, os.PathLike | str) else f"a {type(value).__name__}"
        raise InputError(f"{key}: cannot use {name}: {getattr(error, 'strerror', None) or error}.") from None
    return content


def image_uris(images: Any) -> list[str]:
    """Of one image or a list of them, to send to another process."""
    from nbfinetune.pictures import as_data_uri

    several = images if isinstance(images, list | tuple) else [] if images is None else [images]
    return [as_data_uri(checked_image(image, "images")) for image in several]
