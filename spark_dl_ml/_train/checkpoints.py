"""A folder of checkpoints. docs/reference/formats.md has the format.

Ranks write their parts without talking to each other. A checkpoint counts once all are whole.
"""

import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from spark_dl_ml._errors import ConfigError, check_format, warn
from spark_dl_ml._storage.store import UNFINISHED, FileStore

FORMAT_VERSION = 2

_NAME = re.compile(r"epoch-(\d+)-step-(\d+)-([0-9a-f]+)-part-\d+-of-(\d+)\.checkpoint")
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 1 << 23
_LONGEST_HEADER = 1 << 20


@dataclass(frozen=True, order=True)
class Checkpoint:
    epoch: int
    """The number of epochs that are done."""
    step: int
    """The number of the next epoch's steps that are done."""
    attempt: str
    parts: int

    @classmethod
    def of(cls, name: str) -> "Checkpoint | None":
        found = _NAME.fullmatch(name.removesuffix(UNFINISHED))
        return found and cls(int(found[1]), int(found[2]), found[3], int(found[4]))

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch, self.step

    @property
    def names(self) -> list[str]:
        stem = f"epoch-{self.epoch}-step-{self.step}-{self.attempt}"
        return [f"{stem}-part-{part}-of-{self.parts}.checkpoint" for part in range(self.parts)]


@dataclass(frozen=True)
class CheckpointFolder:
    store: FileStore
    identity: dict[str, Any] = field(default_factory=dict)
    """What a fit must have in common with a checkpoint to go on from it."""
    layout: dict[str, Any] = field(default_factory=dict)
    """What decides which rows come in which step. Only with the same can an epoch be continued."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the objects that `identity` only names, the starting weights and the held-out rows."""
    attempts: frozenset[str] | None = None
    """The attempts whose files this fit may go on from, or delete. None stands for all."""

    def latest(self) -> Checkpoint | None:
        for checkpoint in self._complete():
            headers = [self._header(name, verify=True) for name in checkpoint.names]
            if not all(headers):
                warn(f"Ignored {checkpoint.names[0]}, which is damaged.")
                continue
            self._check(headers[0])
            if not checkpoint.step or headers[0]["layout"] == self.layout:
                return checkpoint
        return None

    def peek(self) -> dict[str, Any] | None:
        """Read the newest header, and refuse another fit's by what `identity` has so far."""
        for header in filter(None, (self._header(each.names[0]) for each in self._complete())):
            self._check(header)
            return header
        return None

    def attempts_present(self) -> frozenset[str]:
        return frozenset(each.attempt for each in filter(None, map(self._own, self.store.names())))

    def write(self, checkpoint: Checkpoint, part: int, dump: Callable[[Any], None]) -> None:
        header = {"formatVersion": FORMAT_VERSION, "identity": self.identity, "layout": self.layout}
        header["fingerprints"] = self.fingerprints
        with self.store.create_atomically(checkpoint.names[part]) as stream:
            summing = _ChecksumWriter(stream)
            summing.write(f"{json.dumps(header)}\n".encode())
            try:
                dump(summing)
            finally:
                if summing.error:  # torch.save hides it behind an error of its own.
                    raise summing.error
            stream.write(summing.checksum.to_bytes(_CHECKSUM_BYTES, "big"))

    @contextmanager
    def open(self, checkpoint: Checkpoint, part: int) -> Iterator[pa.NativeFile]:
        """Open a part, at the start of what `dump` wrote."""
        with self.store.open(checkpoint.names[part]) as stream:
            _read_header(stream)
            yield stream

    def prune(self, newest: Checkpoint, before: Checkpoint | None) -> None:
        """Delete all but these two, and their epochs' starts, which any worker count can use."""
        between_epochs = [(each.epoch, 0) for each in (newest, before) if each and each.step]

        def is_spare(found: Checkpoint | None) -> bool:
            if found is None or found in (newest, before) or found.position > newest.position:
                return False
            return found.position not in between_epochs

        self.store.discard(name for name in self.store.names() if is_spare(self._own(name)))

    def _own(self, name: str) -> Checkpoint | None:
        found = Checkpoint.of(name)
        return (
            found if found and (self.attempts is None or found.attempt in self.attempts) else None
        )

    def _complete(self) -> list[Checkpoint]:
        """List the checkpoints that have all their parts, newest first."""
        finished = (name for name in self.store.names() if not name.endswith(UNFINISHED))
        found = Counter(filter(None, map(self._own, finished)))
        return sorted((each for each in found if found[each] == each.parts), reverse=True)

    def _header(self, name: str, verify: bool = False) -> dict[str, Any]:
        """Read a file's header, which is empty if the file is damaged."""
        with self.store.open(name) as stream:
            try:
                header = _read_header(stream)
            except ValueError:
                return {}
            check_format(name, header.get("formatVersion", 0), FORMAT_VERSION)
            if not verify:
                return header
            end, checksum = stream.size() - _CHECKSUM_BYTES, 0
            stream.seek(0)
            for start in range(0, end, _BLOCK_BYTES):
                checksum = zlib.crc32(stream.read(min(_BLOCK_BYTES, end - start)), checksum)
            return header if int.from_bytes(stream.read(), "big") == checksum else {}

    def _check(self, header: dict[str, Any]) -> None:
        for name, ours in self.identity.items():
            if (theirs := header["identity"].get(name, ours)) != ours:
                raise self.of_another_fit(
                    f"its {name} is {str(theirs)[:200]}, and this one's is {str(ours)[:200]}"
                )

    def of_another_fit(self, difference: str, way_on: str = "") -> ConfigError:
        return ConfigError(
            f"checkpointPath {self.store.location.url!r} holds a checkpoint of another fit: "
            f"{difference}. {way_on}To start anew, choose another folder or empty this one."
        )


def _read_header(stream: pa.NativeFile) -> dict[str, Any]:
    line = stream.read(min(_LONGEST_HEADER, stream.size())).partition(b"\n")[0]
    header = json.loads(line)
    stream.seek(min(len(line) + 1, stream.size()))
    return header


class _ChecksumWriter:
    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream, self.checksum = stream, 0
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        self.checksum = zlib.crc32(content, self.checksum)
        try:
            return self._stream.write(content)
        except OSError as error:
            self.error = error
            raise

    def flush(self) -> None:
        pass
