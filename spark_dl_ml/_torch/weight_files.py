"""Tensors by name in safetensors files: one file, or parts that are each small enough to hold."""

import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import safetensors.torch
import torch
from torch import Tensor

from spark_dl_ml._storage import lazy_files
from spark_dl_ml._storage.lazy_files import Content, Files, LocalFile

_PART_BYTES = 1 << 27
_MOST_PARTS = 64  # A Model keeps each of them open.
_READ_BYTES = 1 << 24
_HEADER_SIZE = struct.Struct("<Q")


def parts(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """Deal tensors of these sizes in bytes to files, in their order."""
    enough, groups, filled = max(_PART_BYTES, sum(sizes.values()) // _MOST_PARTS), [list[str]()], 0
    for name, size in sizes.items():
        if filled >= enough:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {"weights.safetensors": groups[0]}
    return {f"weights-{number:05}.safetensors": names for number, names in enumerate(groups, 1)}


def write(tensors: Mapping[str, Tensor]) -> Files:
    dealt = parts({name: tensor.nbytes for name, tensor in tensors.items()})
    return {file: write_part({n: tensors[n] for n in names}) for file, names in dealt.items()}


def write_part(tensors: Mapping[str, Tensor]) -> Content:
    tensors = _unshared(tensors)
    if sum(each.nbytes for each in tensors.values()) < lazy_files.LARGE_BYTES:
        return safetensors.torch.save(tensors)
    return lazy_files.written_by(partial(safetensors.torch.save_file, tensors), "part.safetensors")


def read(files: Files) -> dict[str, Tensor]:
    """Return all tensors. Those on this machine's disk are mapped, and copied only if changed."""
    tensors = dict[str, Tensor]()
    for content in _weights_among(files):
        if isinstance(content, LocalFile):
            tensors |= safetensors.torch.load_file(content.path)
        else:
            tensors |= safetensors.torch.load(bytes(content))
    return tensors


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, of which a rank reads only the rows that it needs."""

    content: Content
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int

    def empty(self) -> Tensor:
        """Return a tensor of its shape and type. It takes no memory until it is written to."""
        return torch.empty(self.shape, dtype=self._read((0,), 0, 0).dtype)

    def rows(self, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Yield a range of its rows in small runs, each with the number of its first row."""
        row_bytes = self.nbytes // self.shape[0]
        most = max(_READ_BYTES // row_bytes, 1)
        for row in range(start, stop, most):
            count = min(most, stop - row)
            yield row, self._read((count, *self.shape[1:]), row * row_bytes, count * row_bytes)

    def whole(self) -> Tensor:
        return self._read(self.shape, 0, self.nbytes)

    def _read(self, shape: tuple[int, ...], start: int, size: int) -> Tensor:
        """Have safetensors read a range of the bytes, as if it were a file of its own."""
        entry = {"dtype": self.dtype, "shape": shape, "data_offsets": [0, size]}
        header, start = json.dumps({"": entry}).encode(), self.start + start
        values = self.content[start : start + size] if size else b""
        return safetensors.torch.load(_HEADER_SIZE.pack(len(header)) + header + values)[""]


def index(files: Files) -> dict[str, StoredTensor]:
    """Find all tensors from the files' headers."""
    found = {}
    for content in _weights_among(files):
        end = _HEADER_SIZE.size + _HEADER_SIZE.unpack(content[: _HEADER_SIZE.size])[0]
        for name, entry in json.loads(content[_HEADER_SIZE.size : end]).items():
            (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
            found[name] = StoredTensor(content, entry["dtype"], shape, end + start, stop - start)
    return found


def _weights_among(files: Files) -> list[Content]:
    return [content for name, content in files.items() if name.endswith(".safetensors")]


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors that safetensors refuses: those that share memory or are not contiguous."""
    result, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        seen.add(storage.data_ptr())
        result[name] = tensor
    return result
