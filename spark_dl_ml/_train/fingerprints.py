"""A fingerprint of functions and objects that is the same in any process. Pickles are not."""

import dis
import hashlib
import inspect
import logging
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DEEPEST = 60
_PACKAGES = (site.getusersitepackages(), *site.getsitepackages())
_LIBRARIES = (sysconfig.get_path("stdlib"), *_PACKAGES)


@dataclass(frozen=True)
class Fingerprint:
    content: str
    versions: str
    """A hash of Python's and the libraries' versions, which alone may change `content`."""

    @classmethod
    def of(cls, value: object, settings_of: Callable[[object], Any]) -> "Fingerprint":
        """Fingerprint a value. `settings_of` gives what defines a framework's own objects."""
        walk = _Walk(settings_of)
        content = walk.digest(value)
        versions = [getattr(sys.modules.get(name), "__version__", "") for name in walk.libraries]
        return cls(content, _hash(f"{sys.version_info[:2]} {sorted(map(str, versions))}"))

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        return cls(*text.split("-"))

    def __str__(self) -> str:
        return f"{self.content}-{self.versions}"


def attributes(instance: object) -> dict[str, Any]:
    """Return an object's attributes, but a library's private ones, which are caches and state."""
    slots = (name for cls in type(instance).__mro__ for name in vars(cls).get("__slots__", ()))
    found = {name: getattr(instance, name, None) for name in slots if not name.startswith("__")}
    found |= getattr(instance, "__dict__", {})
    is_own = not _is_library(type(instance))
    return {name: each for name, each in found.items() if is_own or not name.startswith("_")}


class _Walk:
    """Hashes objects: the user's code by what it does and uses, and a library's by its file."""

    def __init__(self, settings_of: Callable[[object], Any]) -> None:
        self._settings_of = settings_of
        self._seen: dict[int, tuple[object, str]] = {}
        self.libraries: set[str] = set()

    def digest(self, value: Any, depth: int = 0) -> str:
        if value is None or isinstance(value, int | float | str):
            return _hash(repr(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"  # Holding it keeps its id from being reused.
            self._seen[id(value)] = value, self._combine(value, depth + 1)
        return self._seen[id(value)][1]

    def _combine(self, value: Any, depth: int) -> str:
        if depth > _DEEPEST:
            return "deep"
        if (settings := self._settings_of(value)) is not None:
            return self.digest(settings, depth)
        if isinstance(value, bytes | bytearray):
            return _hash(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return _hash(f"{value.dtype} {value.shape} {_hash(np.ascontiguousarray(value))}")
        digests = [self.digest(part, depth) for part in self._parts(value)]
        return _hash(" ".join(sorted(digests) if isinstance(value, Mapping | Set) else digests))

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, list | tuple | Set):
            return list(value)
        if isinstance(value, ModuleType | logging.Logger):
            return []
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, FunctionType | type):
            return self._parts_of_code(value)
        if hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if hasattr(type(value), "__array__"):
            return [*np.ravel(value).tolist(), getattr(value, "axes", None)]  # pandas's labels.
        if inspect.isroutine(value) or hasattr(value, "__fspath__"):
            return [getattr(value, "__name__", None) or str(value)]
        # An object that is written in C, such as a date or a pattern, shows itself only as text.
        text = "" if hasattr(value, "__dict__") else repr(value)
        return [type(value), attributes(value), "" if "0x" in text else text]

    def _parts_of_code(self, code: Any) -> list[Any]:
        if _is_library(code):
            self.libraries.add(str(code.__module__).partition(".")[0])
            return [code.__qualname__, vars(code).get("__wrapped__"), _installed_source(code)]
        if isinstance(code, type):
            members = {
                name: each
                for name, each in vars(code).items()
                if inspect.isroutine(each) or not name.startswith("_")
            }
            return [members, code.__bases__]
        used = {name: code.__globals__.get(name) for name in _global_names(code.__code__)}
        cells, names = list(_closure(code)), _names(code.__code__)
        read = [_read_from(each, names) for each in (*used.values(), *cells)]
        return [code.__code__, code.__defaults__, code.__kwdefaults__, used, *cells, read]


def _read_from(module: Any, names: Set[str]) -> dict[str, Any]:
    """Return the attributes of these names in a module of the user's, and in its submodules."""
    if not isinstance(module, ModuleType) or _is_installed(module):
        return {}
    found = {name: vars(module)[name] for name in names & vars(module).keys()}
    return {name: _read_from(each, names - {name}) or each for name, each in found.items()}


def _installed_source(code: Any) -> bytes | None:
    """Read the file that defines an installed package's code, which may be the user's own wheel."""
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    is_ours = str(code.__module__).startswith("spark_dl_ml")
    is_source = file.startswith(_PACKAGES) and file.endswith(".py") and not is_ours
    return Path(file).read_bytes() if is_source and Path(file).is_file() else None


def _is_library(code: Any) -> bool:
    if str(code.__module__).partition(".")[0] == "spark_dl_ml":
        return True
    if isinstance(code, FunctionType):
        return code.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    return code.__module__ in sys.modules and _is_installed(sys.modules[code.__module__])


def _is_installed(module: ModuleType) -> bool:
    file, name = vars(module).get("__file__") or "", module.__name__
    is_built_in = name in sys.builtin_module_names or name.startswith("spark_dl_ml")
    return name != "__main__" and (is_built_in or file.startswith(_LIBRARIES))


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _hash(content: Any) -> str:
    raw = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(raw).hexdigest()[:16]
