"""Lets a Spark Param be declared in one statement. See "Adding a Param" in CONTRIBUTING.md."""

import copy
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from pyspark.ml.param import Param, Params
from typing_extensions import Self

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._ml.params.converters import argument

T = TypeVar("T")

# What MLlib, Keras, torch and Horovod call some of the Params.
_OTHER_NAMES = {
    **dict.fromkeys(("maxIter", "max_epochs"), "epochs"),
    **dict.fromkeys(("lr", "stepSize"), "learningRate"),
    "num_proc": "numWorkers",
    "validation_split": "validationFraction",
    "patience": "earlyStoppingPatience",
}


class Identity(enum.Flag):
    """How a checkpoint records a Param, so that a fit with another value does not resume it.

    Released checkpoints record exactly the Params that have `NAME` or `CONTENT` now, and the
    folders of a grid's points are named for those with `NAME`. So a new Param takes `IF_SET`.
    """

    NONE = 0
    NAME = enum.auto()
    """Its JSON form, or the name of an object."""
    CONTENT = enum.auto()
    """Its fingerprint, which covers a function's body and a loss's class weights."""
    IF_SET = enum.auto()
    """Its fingerprint, unless it has its default."""


class AutoParam(Param[T]):
    """A Param that takes its name from the attribute it is assigned to.

    `convert` checks a value as it is set, and its annotations are the types that editors show.
    `config` names the field of `TrainConfig` in which ranks get the value. `needs` names a Param
    without which this one has no effect. `accessor` is the X of `getX` and `setX`, where that does
    not follow from the name.
    """

    def __init__(
        self,
        doc: str,
        convert: Callable[[Any], T],
        default: Any = None,
        *,
        config: str | None = None,
        identity: Identity = Identity.NONE,
        needs: str | None = None,
        accessor: str = "",
    ) -> None:
        super().__init__(Params._dummy(), "", doc, self.checked)
        self.convert, self.default, self.accessor = convert, default, accessor
        self.config, self.identity, self.needs = config, identity, needs

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.accessor = self.accessor or "".join(w[0].upper() + w[1:] for w in name.split("_"))

    def with_default(self, default: Any, doc: str | None = None) -> Self:
        """Return this Param for a stage that has another default, and perhaps other words."""
        changed = copy.copy(self)
        changed.default, changed.doc = default, doc or self.doc
        return changed

    def checked(self, value: Any) -> Any:
        return None if value is None else argument(self.name, value, self.convert)

    def accessors(self) -> dict[str, Callable[..., Any]]:
        """Make the methods `getX` and `setX`."""

        def getter(stage: HasParams) -> Any:
            return stage.getOrDefault(self.name)

        def setter(stage: HasParams, value: Any) -> Any:
            return stage._set(**{self.name: value})

        getter.__doc__ = setter.__doc__ = self.doc
        return {f"get{self.accessor}": getter, f"set{self.accessor}": setter}


class HasParams(Params):
    """A class that declares `AutoParam`s. Each gets a keyword, a getter and a setter."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(**self._defaults())
        self._set(**params)

    def __init_subclass__(cls) -> None:
        for param in [each for each in vars(cls).values() if isinstance(each, AutoParam)]:
            for name, method in param.accessors().items():
                if name not in vars(cls):
                    setattr(cls, name, method)
        # What `help` and a notebook's completion show.
        defaults = dict.fromkeys(cls._other_keywords()) | cls._defaults()
        parameters = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name])
            for name in sorted(defaults, key=lambda name: name != "model")
        ]
        cls.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]

    def setParams(self, **params: Any) -> Self:
        """Set several Params by name."""
        return self._set(**params)

    @classmethod
    def _declared_params(cls) -> dict[str, AutoParam]:
        members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
        return {name: member for name, member in members if isinstance(member, AutoParam)}

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: param.default for name, param in cls._declared_params().items()}

    @classmethod
    def _other_keywords(cls) -> list[str]:
        """Name what the constructor takes beside the Params."""
        parameters = inspect.signature(cls.__init__).parameters.values()
        return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]

    def _either(self, one: str, several: str) -> list[Any]:
        """Return the value of a pair such as `labelCol` and `labelCols`, as a list."""
        if self.isSet(one) and self.isSet(several):
            raise ConfigError(f"Both {one} and {several} are set. Set one of them to None.")
        return self.getOrDefault(several) or [self.getOrDefault(one)]

    def _convert(self, name: str, value: Any) -> Any:
        param = self.getParam(name)
        return param.checked(value) if isinstance(param, AutoParam) else param.typeConverter(value)

    def _shown_values(self) -> dict[str, Any]:
        """Return every Param's value by name, but for secrets."""
        values = self.extractParamMap().items()
        return {param.name: value for param, value in values if not isinstance(param, SecretParam)}

    def _values_to_save(self) -> dict[str, Any]:
        """Return the values that are set, but for secrets."""
        values = self._paramMap.items()
        return {param.name: value for param, value in values if not isinstance(param, SecretParam)}

    def set(self, param: Param, value: Any) -> None:
        self._shouldOwn(param)
        self._set(**{param.name: value})

    def _set(self, **values: Any) -> Self:
        """Set all of the values or none. None puts a Param back to its default."""
        for name in values:
            if not self.hasParam(name):
                advice = suggest(_OTHER_NAMES.get(name, name), self._declared_params())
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
    """A dict of credentials, which is never shown, logged or saved."""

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

    def _hide(self, value: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise ConfigError(f"{self.name} must be a dict with names as its keys.")
        return Secrets(value)
