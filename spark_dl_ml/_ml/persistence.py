"""Saves and loads stages as Spark ML's metadata and files. See docs/reference/formats.md."""

import hashlib
import json
import os
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, TypeVar

from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame
from typing_extensions import Self

from spark_dl_ml._cluster.folders import Folder, folder_at
from spark_dl_ml._errors import ConfigError, DataError, check_format
from spark_dl_ml._ml.params.auto_param import HasParams
from spark_dl_ml._ml.params.converters import is_json
from spark_dl_ml._network.framework import load_framework
from spark_dl_ml._network.pickling import CODE_FILE, holds_code
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._storage.lazy_files import Files

FORMAT_VERSION = 3
_PYTHON = "{}.{}".format(*sys.version_info)


@dataclass(frozen=True, kw_only=True)
class SavedStage:
    """What a stage saves."""

    params: dict[str, Any]
    """The Params that are set, as far as they have a JSON form."""
    files: Files = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, Any] = field(default_factory=dict)
    """Other stages, each saved by itself in a folder of this name."""
    frames: dict[str, DataFrame] = field(default_factory=dict)
    """Tables, each saved as Parquet in a folder of this name."""
    python: str = _PYTHON

    def check_python(self, file: str, remedy: str) -> None:
        if self.python != _PYTHON and holds_code(bytes(self.files[file])):
            raise ConfigError(
                f"This was saved under Python {self.python} with code from a script or notebook, "
                f"which Python {_PYTHON} cannot run. {remedy}"
            )


class Persistent(HasParams, MLWritable, MLReadable):
    """A stage that saves itself through `_contents`, and loads through `_restore`."""

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> "StageReader[Self]":
        return StageReader(cls)

    def _contents(self) -> SavedStage:
        raise NotImplementedError

    def _restore(self, contents: SavedStage) -> None:
        raise NotImplementedError


class HoldsObjects(Persistent):
    """A stage whose Params may be a network, and other objects that have no JSON form."""

    _framework: ClassVar[str]

    def _custom_object_scope(self) -> AbstractContextManager[Any]:
        """Return the block within which the framework knows the user's classes by name."""
        return nullcontext()

    def _contents(self) -> SavedStage:
        values = self._values_to_save()
        objects = {name: value for name, value in values.items() if not is_json(value)}
        plain = {name: value for name, value in values.items() if name not in objects}
        if not objects:
            return SavedStage(params=plain)
        framework = load_framework(self._framework)
        network = objects.pop("model") if framework.is_network(objects.get("model")) else None
        with self._custom_object_scope():
            for name, value in objects.items():
                framework.pickler.dumps(value, name)
            return SavedStage(params=plain, files=framework.pack(network, objects))

    def _restore(self, contents: SavedStage) -> None:
        if contents.files:
            contents.check_python(CODE_FILE, "Save it again under this version.")
            network, objects = load_framework(self._framework).unpack(contents.files)
            self._set(**objects, **({} if network is None else {"model": network}))


P = TypeVar("P", bound=Persistent)


class _Writer(MLWriter):
    def __init__(self, stage: Persistent) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: Any) -> None:
        # The stock method deletes the old model first, which loses it if saving then fails.
        path = os.fspath(path)
        target = folder_at(self.sparkSession, path)
        if not self.shouldOverwrite and target.exists():
            raise FileExistsError(
                f"{path} exists. To replace it, use write().overwrite().save(path)."
            )
        stage, contents = self._stage, self._stage._contents()
        metadata = {
            "class": _public_name(type(stage)),
            "timestamp": int(time.time() * 1000),
            "sparkVersion": self.sparkSession.version,
            "uid": stage.uid,
            "paramMap": contents.params,
            "defaultParamMap": {
                param.name: value for param, value in stage._defaultParamMap.items()
            },
            "formatVersion": FORMAT_VERSION,
            "pythonVersion": contents.python,
            "files": {name: _fingerprint(content) for name, content in contents.files.items()},
            "inChunks": target.writes_chunks,
            "facts": contents.facts,
            "stages": {name: _public_name(type(each)) for name, each in contents.stages.items()},
            "frames": list(contents.frames),
        }

        def save_stages(folder: str) -> None:
            for name, each in contents.stages.items():
                each.write().save(f"{folder}/{name}")
            for name, frame in contents.frames.items():
                frame.write.parquet(f"{folder}/{name}")

        target.replace_with(json.dumps(metadata), contents.files, save_stages)


class StageReader(MLReader[P], Generic[P]):
    def __init__(self, cls: type[P], **options: Any) -> None:
        super().__init__()
        self._cls, self._options = cls, options

    def load(self, path: Any) -> P:
        path = os.fspath(path)
        folder = folder_at(self.sparkSession, path)
        metadata = self._metadata(folder, path)
        if "folder" in metadata:  # It replaced another under Spark Connect.
            return self.load(f"{path}/{metadata['folder']}")
        read = folder.read_chunks if metadata.get("inChunks") else folder.read
        files = {}
        for name, expected in metadata["files"].items():
            if not folder.exists(name):
                raise DataError(f"{path}/{name} is missing.")
            files[name] = read(name)
            if (found := _fingerprint(files[name])) != expected:
                raise DataError(
                    f"{path}/{name} is damaged: its {found['bytes']} bytes are not the "
                    f"{expected['bytes']} that were saved. Copy or save the model again."
                )
        stage = self._cls()._resetUid(metadata["uid"])
        stage._setDefault(**metadata["defaultParamMap"])
        contents = SavedStage(
            params=metadata["paramMap"],
            files=files,
            facts=metadata["facts"],
            stages={
                name: resolve_name(cls).load(f"{path}/{name}")
                for name, cls in metadata.get("stages", {}).items()
            },
            frames={name: folder.read_frame(name) for name in metadata.get("frames", ())},
            python=metadata["pythonVersion"],
        )
        stage._restore(contents, **self._options)
        for name, value in contents.params.items():
            try:
                stage._set(**{name: value})
            except ConfigError:  # An earlier release took this value, so its save must still open.
                stage._paramMap[stage.getParam(name)] = value
        return stage

    def _metadata(self, folder: Folder, path: str) -> dict[str, Any]:
        wanted = _public_name(self._cls)
        if not folder.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        try:
            metadata = json.loads(folder.read_metadata() if folder.exists("metadata") else "")
        except ValueError as error:
            raise DataError(
                f"{path} holds no readable {wanted}. If it holds a Pipeline or a CrossValidator, "
                f"load it with that class. {error}"
            ) from None
        if metadata["class"] != wanted:
            raise DataError(f"{path} holds a {metadata['class']}, not a {wanted}. Load it as such.")
        check_format(path, metadata["formatVersion"], FORMAT_VERSION)
        return metadata


def _public_name(cls: type) -> str:
    ours = cls.__module__.startswith("spark_dl_ml._")
    return f"{'spark_dl_ml' if ours else cls.__module__}.{cls.__name__}"


def _fingerprint(content: lazy_files.Content) -> dict[str, Any]:
    lazy_files.stream(content, (digest := hashlib.sha256()).update)
    return {"bytes": len(content), "sha256": digest.hexdigest()}
