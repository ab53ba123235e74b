"""Image files and Spark's image structs as arrays of floats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_dl_ml._data import images
from spark_dl_ml._data.preprocessing import Cells, Preprocessor, decode_each, only_column
from spark_dl_ml._errors import ConfigError, DataError

# By the number of channels: Pillow's mode, and the order in which Spark stores them.
_SPARK_MODES = {1: ("L", "L"), 3: ("RGB", "BGR"), 4: ("RGBA", "BGRA")}
# A large JPEG is decoded at a half, a quarter or an eighth, while that leaves so many times `size`.
_DRAFT_MARGIN = 3
_MOST_ASPECT = 1000
# The EXIF tag, and its values for which the sides change places.
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


@dataclass(frozen=True)
class DecodeImages(Preprocessor):
    """Decodes, resizes and normalizes images: `(pixel / 255 - mean) / std`, as float32.

    It takes PNG or JPEG bytes, as in the `content` column of Spark's `binaryFile` source, or the
    struct of its `image` source. Grey, RGB and RGBA may be mixed; alpha is dropped. A photo is
    turned upright by its EXIF tag. An image that cannot be decoded makes its row invalid, for
    `handleInvalid` to decide on.

    `size` is one number or `(height, width)`. `mean` and `std` are one number or one per channel.
    `channels` is 3 for RGB or 1 for grey. Keras's layers want `channelsFirst=False`.

    >>> net.setParams(featuresCol="content", preprocess=DecodeImages(224, mean=0.5, std=0.5))
    """

    __module__ = "spark_dl_ml.preprocess"

    threadSafe = rowWise = True

    size: int | tuple[int, int]
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    channels: int = 3
    channelsFirst: bool = True

    def __post_init__(self) -> None:
        size = np.array(self.size)
        if size.shape not in ((), (2,)) or size.dtype.kind not in "iu" or size.min() < 1:
            raise ConfigError(f"size must be a number or (height, width), not {self.size!r}.")
        if self.channels not in (1, 3):
            raise ConfigError(f"channels must be 1 or 3, not {self.channels!r}.")
        counts = {np.size(self.mean), np.size(self.std)}
        if not counts <= {1, self.channels} or not np.all(self.std):
            raise ConfigError(
                f"mean and std must each be one number or {self.channels}, and std cannot be 0."
            )
        try:
            images.check_pixels(*self._shape)
        except ValueError as error:
            raise ConfigError(f"size cannot be {self.size!r}. {error}") from None

    @property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:  # type: ignore[override]
        shape = (-1, 1, 1) if self.channelsFirst else (-1,)
        mean, std = (np.array(each, np.float32).reshape(shape) for each in (self.mean, self.std))
        return 1 / (255 * std), -mean / std

    def unscaled(self, columns: Cells) -> np.ndarray:
        cells, size = only_column(columns, self), self._shape
        shape = (self.channels, *size) if self.channelsFirst else (*size, self.channels)
        result = np.empty((len(cells), *shape), np.uint8)
        pixels = result.transpose(0, 2, 3, 1) if self.channelsFirst else result
        for row, decoded in enumerate(decode_each(self._decode, cells, "An image")):
            pixels[row] = decoded.reshape(pixels.shape[1:])
        return result

    @property
    def _shape(self) -> tuple[int, int]:
        height, width = np.broadcast_to(self.size, 2).tolist()
        return height, width

    def _decode(self, cell: Any) -> np.ndarray:
        image = _open(cell)
        orientation = image.getexif().get(_ORIENTATION)
        size = self._shape[::-1] if orientation in _SIDEWAYS else self._shape
        least = tuple(_DRAFT_MARGIN * side for side in size[::-1])
        _, box = image.draft(None, least) or (None, None)
        image = _in_mode(image, "RGB" if self.channels == 3 else "L")
        image = image.resize(size[::-1], images.pillow().Resampling.BILINEAR, box)
        return np.asarray(_upright(image, orientation) if orientation else image)


@dataclass(frozen=True)
class ProcessImages(Preprocessor):
    """Decodes images as `DecodeImages` does, and hands them to a Hugging Face image processor.

    >>> net.setPreprocess(ProcessImages(AutoImageProcessor.from_pretrained(name)))
    """

    __module__ = "spark_dl_ml.preprocess"

    threadSafe = rowWise = True

    processor: Any

    def __call__(self, columns: Cells) -> dict[str, np.ndarray]:
        rows = list(decode_each(self._process, only_column(columns, self), "An image"))
        if len({tuple(each.shape for each in row.values()) for row in rows}) > 1:
            raise ConfigError("The image processor gives images of several sizes. Have it crop.")
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def _process(self, cell: Any) -> Mapping[str, np.ndarray]:
        image = _open(cell)
        orientation, image = image.getexif().get(_ORIENTATION), _in_mode(image, "RGB")
        # A processor first brings the shorter side to its size, however long the other gets.
        if max(image.size) > _MOST_ASPECT * min(image.size):
            raise ValueError(f"One side is more than {_MOST_ASPECT} times as long as the other.")
        image = _upright(image, orientation) if orientation else image
        made = self.processor(images=image, return_tensors="pt")
        return {name: each.numpy() for name, each in made.items()}


def _open(cell: Any) -> Any:
    if isinstance(cell, Mapping) and "nChannels" in cell:
        return _from_spark(cell)
    if isinstance(cell, bytes | bytearray):
        return images.open_image(bytes(cell))
    raise DataError(
        f"An image is bytes or Spark's image struct, not {type(cell).__name__}. "
        "Read files with spark.read.format('binaryFile'), and use its content column."
    )


def _in_mode(image: Any, mode: str) -> Any:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them.
        image = images.pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _upright(image: Any, orientation: Any) -> Any:
    from PIL import ImageOps

    image.info.clear()  # Or Pillow would write the other tags anew, and fail on odd ones.
    image.getexif()[_ORIENTATION] = orientation
    return ImageOps.exif_transpose(image)


def _from_spark(cell: Mapping[str, Any]) -> Any:
    if cell["nChannels"] not in _SPARK_MODES:
        raise ValueError(f"Spark could not read {cell.get('origin')}.")
    images.check_pixels(cell["width"], cell["height"])
    mode, order = _SPARK_MODES[cell["nChannels"]]
    size = cell["width"], cell["height"]
    return images.pillow().frombytes(mode, size, bytes(cell["data"]), "raw", order)
