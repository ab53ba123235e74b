"""Pickles the user's code: by value if it is from a script or notebook, and else by name."""

import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import MethodType
from typing import Any

import cloudpickle

from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._storage.lazy_files import Content

CODE_FILE = "code.pkl"
"""The one file of a packed network that is a pickle."""
PREPROCESS_FILE = "preprocess.pkl"
PREDICT_STEP_FILE = "predict_step.pkl"


class Pickler(cloudpickle.Pickler):
    """Pickles the user's objects. Frameworks extend it to keep weights out of the pickle."""

    @classmethod
    def dumps(cls, value: object, what: str, *args: Any) -> bytes:
        buffer = io.BytesIO()
        with explain_pickling_errors(what):
            cls(buffer, *args).dump(value)
        return buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would name the private module that defines a method such as `tagWords`.
        if isinstance(value, MethodType) and _is_our_method(value):
            return getattr, (value.__self__, value.__name__)
        return super().reducer_override(value)

    @classmethod
    def find(cls, owner: object, kind: Any) -> list[Any]:
        """Find the objects of a kind that came here with another, by pickling it again."""
        found = {}

        class Finder(cls):  # type: ignore[valid-type, misc]
            def persistent_id(self, value: object) -> str | None:
                if isinstance(value, kind):
                    found[id(value)] = value
                    return "found"
                return "left alone" if isinstance(value, type) and _is_defined_here(value) else None

        Finder(io.BytesIO()).dump(owner)
        return list(found.values())


class Unpickler(pickle.Unpickler):
    @classmethod
    def loads(cls, content: Content, *args: Any) -> Any:
        return cls(io.BytesIO(bytes(content)), *args).load()

    def find_class(self, module: str, name: str) -> Any:
        found = self._find(module, name)
        if module.startswith("cloudpickle") and name == "_class_setstate":
            return partial(_fill_class, found)
        if module.startswith("cloudpickle") and name == "subimport":
            return _import
        return found

    def _find(self, module: str, name: str) -> Any:
        _import(module)
        try:
            return super().find_class(module, name)
        except AttributeError:
            raise ConfigError(
                f"The model needs {name!r} from module {module!r}, but the version of that module "
                "here has no such name. Install the version that the model was made with."
            ) from None


@dataclass(frozen=True)
class Pickled:
    """Code of the user's. Calling this unpickles it, once, where we can explain a failure."""

    content: bytes = field(repr=False)

    def __call__(self) -> Any:
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return Pickled, (self.content,)

    @cached_property
    def _value(self) -> Any:
        return Unpickler.loads(self.content)


@contextmanager
def explain_pickling_errors(what: str) -> Iterator[None]:
    """Explains a failure to pickle or copy something of the user's."""
    try:
        yield
    except Exception as error:
        if "SparkContext" in str(error) or "CONTEXT_ONLY" in str(error):
            problem = "It refers to the SparkSession or a DataFrame, which only the driver has."
        else:
            problem = summarize(error)
        raise ConfigError(
            f"{what} cannot be sent to the workers. {problem} Drop that reference: collect the "
            "values that you need into plain Python objects first."
        ) from None


def holds_code(content: bytes) -> bool:
    """Whether a pickle has bytecode in it, which only this minor version of Python can run."""
    return b"CodeType" in content


def _is_our_method(method: MethodType) -> bool:
    """Whether this package defines it, and no subclass of the user's has replaced it."""
    is_ours = str(getattr(method, "__module__", "")).startswith("spark_dl_ml.")
    return is_ours and getattr(method.__self__, method.__name__, None) == method


def _is_defined_here(cls: type) -> bool:
    """Whether a class is this process's own, and not one that came by value in a pickle."""
    return getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls


def _import(module: str) -> Any:
    try:
        __import__(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The model or a Param needs module {error.name!r}, which a Python process here cannot "
            "import. Install it on the driver and executors, ship it with sparkContext.addPyFile, "
            "or call cloudpickle.register_pickle_by_value on it before fitting."
        ) from None
    return sys.modules[module]


def _fill_class(fill: Any, cls: type, state: Any) -> type:
    # In the process that defined a class, cloudpickle hands back that very class and then replaces
    # its methods with copies that no longer see the notebook's variables. Leave it alone.
    return cls if _is_defined_here(cls) else fill(cls, state)
