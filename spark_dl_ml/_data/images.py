"""Opens an image file with Pillow, within the limit on pixels."""

import io
from typing import Any

from spark_dl_ml._data import limits
from spark_dl_ml._errors import ConfigError

# Some of Pillow's other formats start outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP")


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise ConfigError(
            "Decoding images needs Pillow. Install spark_dl_ml with its [images] extra."
        ) from None
    return Image


def open_image(content: bytes) -> Any:
    """Read an image's header. Raises an OSError or ValueError if that is no good."""
    module = pillow()
    try:
        image = module.open(io.BytesIO(content), formats=_FORMATS)
    except module.UnidentifiedImageError:
        raise ValueError(f"It is none of {', '.join(_FORMATS)}.") from None
    except (module.DecompressionBombError, module.DecompressionBombWarning):
        raise _too_large() from None
    check_pixels(*image.size)
    return image


def check_pixels(width: int, height: int) -> None:
    if width * height > limits.IMAGE_PIXELS:
        raise _too_large()
    if max(width, height) > limits.IMAGE_SIDE:  # Resizing costs much for each line, however short.
        raise ValueError(f"It has a side longer than the limit of {limits.IMAGE_SIDE:,} pixels.")


def _too_large() -> ValueError:
    return ValueError(f"It has more pixels than the limit of {limits.IMAGE_PIXELS:,}.")
