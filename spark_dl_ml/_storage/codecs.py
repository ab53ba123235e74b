"""Decodes the arrays and images in a data set that Petastorm's `materialize_dataset` wrote.

Petastorm itself is not needed. Its schema is a pickle, which is read with a stand-in for every name
in it, so nothing that it names is imported or called.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data import images, limits
from spark_dl_ml._data.arrays import list_array
from spark_dl_ml._errors import ConfigError, DataError, summarize

SCHEMA_KEY = b"dataset-toolkit.unischema.v1"

_CODECS = ("NdarrayCodec", "CompressedNdarrayCodec", "CompressedImageCodec")


@dataclass(frozen=True)
class Codec:
    column: str
    kind: str
    dtype: str
    rank: int

    @property
    def arrow_type(self) -> pa.DataType:
        result = pa.from_numpy_dtype(np.dtype(self.dtype))
        for _ in range(self.rank):
            result = pa.list_(result)
        return result

    def decode(self, cells: pa.Array, drop_invalid: bool) -> pa.Array:
        """Decode cells into nested lists, with a null for each that cannot be decoded."""
        arrays = [self._decode(cell, drop_invalid) for cell in cells.to_pylist()]
        good = [array for array in arrays if array is not None]
        if not good:
            return pa.nulls(len(arrays), self.arrow_type)
        values = pa.array(np.concatenate([array.ravel() for array in good]))
        shapes = np.array([array.shape for array in good], dtype=np.int64)
        for axis in reversed(range(self.rank)):
            values = list_array(values, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
        missing = np.array([array is None for array in arrays])
        return values.take(pa.array(np.cumsum(~missing) - 1, mask=missing))

    def _decode(self, cell: bytes | None, drop_invalid: bool) -> np.ndarray | None:
        if cell is None:
            return None
        try:
            array = self._read(cell)
        except (ConfigError, DataError):
            raise
        except Exception as error:
            if drop_invalid:
                return None
            raise DataError(
                f"Column {self.column!r} has a value that {self.kind} cannot decode. Remove it, or "
                f"set handleInvalid to 'skip'. {summarize(error)}"
            ) from None
        if (array.dtype.name, array.ndim) != (self.dtype, self.rank):
            raise DataError(
                f"Column {self.column!r} decodes to {array.dtype} {list(array.shape)}, but its "
                f"schema says {self.dtype} with {self.rank} axes. Write it with NdarrayCodec."
            )
        return array

    def _read(self, cell: bytes) -> np.ndarray:
        if self.kind == "CompressedImageCodec":
            return np.asarray(images.open_image(cell))
        if self.kind == "CompressedNdarrayCodec":
            with zipfile.ZipFile(io.BytesIO(cell)) as archive:
                limits.check_bytes(f"Column {self.column!r}", archive.getinfo("arr.npy").file_size)
                cell = archive.read("arr.npy")
        return np.lib.format.read_array(io.BytesIO(cell), allow_pickle=False)


def read_codecs(pickled: bytes) -> dict[str, Codec]:
    """Read each column's codec. A column that holds no numbers is left out, and so stays binary."""
    try:
        fields = _StandInUnpickler(io.BytesIO(pickled), encoding="latin1").load().state["_fields"]
        codecs = [_codec(field) for field in fields.values()]
    except Exception as error:
        raise DataError(
            "The data set's _common_metadata has a Petastorm schema that cannot be read. Write it "
            f"again with materialize_dataset. {summarize(error)}"
        ) from None
    return {codec.column: codec for codec in codecs if codec}


def _codec(field: Any) -> Codec | None:
    # PySpark 2 and 3.0 pickled a named tuple as a call with its name, fields and values.
    name, dtype, shape, codec, *_ = (
        field.arguments[2] if field.name == "_restore" else field.arguments
    )
    if getattr(codec, "name", None) not in _CODECS:
        return None
    # Either a class such as `np.float32`, or an instance of `np.dtype`.
    type_name = dtype.arguments[0] if dtype.name == "dtype" else dtype.name.rstrip("_")
    try:
        numpy_type = np.dtype(type_name)
    except TypeError:
        return None
    limits.check_nesting(f"Column {name!r}", len(shape))
    return (
        Codec(name, codec.name, numpy_type.name, len(shape)) if numpy_type.kind in "biuf" else None
    )


class _StandIn:
    """Takes the place of a class or function, and only notes what it is given."""

    name: str
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Any:
        if cls.name == "_reconstructor" and issubclass(arguments[0], _StandIn):
            return arguments[0](*arguments[2] or ())  # How old protocols make an instance.
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _StandInUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type(name, (_StandIn,), {"name": name})
