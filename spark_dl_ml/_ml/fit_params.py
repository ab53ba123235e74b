"""Lets a Model show the Params that it was fitted with, as MLlib's do."""

from typing import TYPE_CHECKING, Any

from pyspark.ml.param import Param

from spark_dl_ml._ml.params.auto_param import HasParams
from spark_dl_ml._ml.params.converters import is_json


class ShowsFitParams(HasParams):
    """They can be read, as by `getLearningRate()`, but not set: that would change nothing."""

    _fitted_with: dict[str, Any]

    def __init__(self) -> None:
        super().__init__()
        self._fitted_with = {}

    def getOrDefault(self, param: Any) -> Any:
        """Return a Param's value, or that of one of the estimator's."""
        name = getattr(param, "name", param)
        return self._fitted_with[name] if name in self._fitted_with else super().getOrDefault(param)

    def extractParamMap(self, extra: dict[Param, Any] | None = None) -> dict[Param, Any]:
        """Return all Params with their values, and the estimator's too."""
        fitted = {Param[Any](self, name, "As in fit."): v for name, v in self._fitted_with.items()}
        return fitted | super().extractParamMap(extra)

    def _note_fit(self, estimator: HasParams) -> None:
        self._fitted_with = {
            param.name: value
            for param, value in estimator.extractParamMap().items()
            if is_json(value) and not getattr(param, "is_secret", False)
            if not self.hasParam(param.name)
        }

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, getter: str) -> Any:
            name = getter[3:4].lower() + getter[4:]
            if getter.startswith("get") and name in vars(self).get("_fitted_with", ()):
                return lambda: self._fitted_with[name]
            return object.__getattribute__(self, getter)
