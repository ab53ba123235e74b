"""Lets a Spark Param be declared in one statement, with its documentation, check and default."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

from pyspark.ml.param import Param, Params
from typing_extensions import Self

from spark_dl_ml._errors import ConfigError, suggest

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
T_contra = TypeVar("T_contra", contravariant=True)
Stage = TypeVar("Stage")

# What MLlib, Keras, torch and Horovod call some of the Params.
_ELSEWHERE = {
    **dict.fromkeys(("maxIter", "max_epochs"), "epochs"),
    **dict.fromkeys(("lr", "stepSize"), "learningRate"),
    "num_proc": "numWorkers",
    "validation_split": "validationFraction",
    "patience": "earlyStoppingPatience",
}


class AutoParam(Param[T]):
    """A Param that takes its name from the attribute it is assigned to."""

    is_secret = False

    def __init__(self, doc: str, convert: Callable[[Any], T], default: Any = None) -> None:
        super().__init__(Params._dummy(), "", doc, self.checked)
        self._convert = convert
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def checked(self, value: Any) -> Any:
        try:
            return None if value is None else self._convert(value)
        except TypeError as error:
            raise ConfigError(f"{self.name} cannot be {repr(value)[:80]}. {error}") from None


class Getter(Protocol[T_co]):
    def __get__(self, stage: object, owner: type) -> Callable[[], T_co]: ...


class Setter(Protocol[T_contra]):
    def __get__(self, stage: Stage, owner: type) -> Callable[[T_contra], Stage]: ...


def accessors(setting: AutoParam[T]) -> tuple[Getter[T], Setter[T]]:
    """Make a Param's `getX` and `setX` methods, typed so that editors know them."""

    def getter(self: "HasParams") -> Any:
        return self.getOrDefault(setting.name)

    def setter(self: "HasParams", value: Any) -> Any:
        return self._set(**{setting.name: value})

    getter.__doc__ = setter.__doc__ = setting.doc
    pair: Any = getter, setter
    return pair


class HasParams(Params):
    """A stage with `AutoParam`s, which checks each value as it is set."""

    _other_defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()
    """Where this class's default is not the Param's own."""
    _other_arguments: ClassVar[tuple[str, ...]] = ("model",)
    """What the constructor takes, whether or not it is a Param."""

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(**self._defaults())

    def __init_subclass__(cls) -> None:
        # What `help` and a notebook's completion show.
        keyword = inspect.Parameter.KEYWORD_ONLY
        defaults = dict.fromkeys(cls._other_arguments) | cls._defaults()
        parameters = [inspect.Parameter(name, keyword, default=defaults[name]) for name in defaults]
        cls.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]

    @classmethod
    def _declared_params(cls) -> dict[str, AutoParam]:
        members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
        return {name: member for name, member in members if isinstance(member, AutoParam)}

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        own = {name: setting.default for name, setting in cls._declared_params().items()}
        return own | dict(cls._other_defaults)

    def _either(self, one: str, several: str) -> list[Any]:
        """Return the value of a pair such as `labelCol` and `labelCols`, as a list."""
        if self.isSet(one) and self.isSet(several):
            raise ConfigError(f"Both {one} and {several} are set. Set one of them to None.")
        return self.getOrDefault(several) or [self.getOrDefault(one)]

    def _convert(self, name: str, value: Any) -> Any:
        param = self.getParam(name)
        return param.checked(value) if isinstance(param, AutoParam) else param.typeConverter(value)

    def _values_to_save(self) -> dict[str, Any]:
        shown = (param for param in self._paramMap if not getattr(param, "is_secret", False))
        return {param.name: self._paramMap[param] for param in shown}

    def set(self, param: Param, value: Any) -> None:
        self._shouldOwn(param)
        self._set(**{param.name: value})

    def _set(self, **values: Any) -> Self:
        """Sets all of the values or none. None puts a Param back to its default."""
        for name in values:
            if not self.hasParam(name):
                advice = suggest(_ELSEWHERE.get(name, name), self._declared_params())
                raise ConfigError(f"{type(self).__name__} has no Param {name!r}. {advice}")
        converted = {name: self._convert(name, value) for name, value in values.items()}
        for name, value in converted.items():
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._paramMap[self.getParam(name)] = value
        return self


class Secrets(Mapping[str, Any]):
    """A mapping whose text shows no value, and whose pickle is empty."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict.fromkeys(self, "<redacted>"))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()

    def __deepcopy__(self, memo: Any) -> "Secrets":
        return self


class SecretParam(AutoParam[Mapping[str, Any]]):
    is_secret = True

    def __init__(self, doc: str) -> None:
        super().__init__(doc, self._hide, {})
        # `ParamGridBuilder` calls this. Setting the Param on a stage does not.
        self.typeConverter = self.refuse_in_grid

    def refuse_in_grid(self, value: Any) -> Any:
        if value:
            raise ConfigError(
                f"{self.name} cannot be in a grid or a param map, which Spark saves and MLflow "
                "logs. Set it on the estimator."
            )
        return value

    def _hide(self, value: Any) -> Secrets:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise ConfigError(f"{self.name} must be a dict with names as its keys.")
        return Secrets(value)
