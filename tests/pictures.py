"""Small image files."""

import io

import numpy as np
from PIL import Image


def encode(pixels, kind="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(np.asarray(pixels)).save(buffer, kind)
    return buffer.getvalue()


def plain(colour, size=(6, 4), kind="PNG"):
    """Of one colour: a grey level, or three or four channels."""
    return encode(np.full((*size, *np.shape(colour)), colour, np.uint8), kind)
