"""An optimizer's settings, from which it can be saved and made anew."""

from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from spark_dl_ml._errors import ConfigError, suggest, summarize
from spark_dl_ml._keras import internals

_NAMED = {
    name.lower(): cls
    for name, cls in vars(keras.optimizers).items()
    if isinstance(cls, type)
    and issubclass(cls, keras.Optimizer)
    and cls not in (keras.Optimizer, LossScaleOptimizer)
}


@dataclass(frozen=True)
class KerasOptimizerSpec:
    """An optimizer's settings without its state. The fields' names are part of the saved format."""

    cls: type[keras.Optimizer]
    settings: dict[str, Any] = field(default_factory=dict)
    no_decay: str | None = None
    """The pattern of names that `exclude_from_weight_decay` was given."""
    loss_scaling: dict[str, Any] | None = None

    @classmethod
    def of(cls, given: Any) -> "KerasOptimizerSpec":
        if isinstance(given, str):
            name = given.lower().replace("_", "")
            if name not in _NAMED:
                raise ConfigError(f"Unknown optimizer {given!r}. {suggest(given, _NAMED)}")
            return cls(_NAMED[name])
        if isinstance(given, type) and issubclass(given, keras.Optimizer):
            return cls(given)
        if isinstance(given, LossScaleOptimizer):
            scaling = {
                key: getattr(given, key) for key in ("initial_scale", "dynamic_growth_steps")
            }
            return replace(cls.of(given.inner_optimizer), loss_scaling=scaling)
        if not isinstance(given, keras.Optimizer):
            raise ConfigError(
                f"optimizer must be a name, or a Keras class or instance, not {given!r}."
            )
        by_variable, no_decay = internals.without_decay(given)
        if by_variable:
            raise ConfigError(
                "The optimizer's exclude_from_weight_decay has a var_list, but workers train "
                "copies of those variables. Give var_names instead."
            )
        # On torch, a stock optimizer is a subclass that belongs to that backend.
        kind = next(
            c for c in type(given).__mro__ if not c.__module__.startswith("keras.src.backend")
        )
        return cls(
            kind, given.get_config() | {"learning_rate": internals.learning_rate(given)}, no_decay
        )

    def changed(self, **settings: Any) -> "KerasOptimizerSpec":
        return replace(self, settings=self.settings | settings)

    def build(self) -> keras.Optimizer:
        try:
            optimizer = self.cls(**self.settings)
        except Exception as error:
            raise ConfigError(
                f"Cannot make optimizer {self.cls.__name__}. Check optimizerParams, learningRate "
                f"and maxGradNorm. {summarize(error)}"
            ) from error
        if self.no_decay:
            optimizer.exclude_from_weight_decay(var_names=[self.no_decay])
        return (
            LossScaleOptimizer(optimizer, **self.loss_scaling) if self.loss_scaling else optimizer
        )
