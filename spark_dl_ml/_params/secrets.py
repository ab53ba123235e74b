"""A Param whose value is never shown, logged or saved."""

from collections.abc import Iterator, Mapping
from typing import Any

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._params.auto_param import AutoParam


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
