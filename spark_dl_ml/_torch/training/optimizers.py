"""Makes the optimizer and its learning-rate schedule from the Params."""

import inspect
import warnings
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn, optim
from torch.optim import lr_scheduler

from spark_dl_ml._errors import ConfigError, suggest, summarize
from spark_dl_ml._network import ignored
from spark_dl_ml._network.builder import check_keywords
from spark_dl_ml._torch.training.criterion import loss_parameters
from spark_dl_ml._train.config import TrainConfig

_NAMED = {
    name.lower(): cls
    for name, cls in vars(optim).items()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and cls is not optim.Optimizer
}


@dataclass(frozen=True)
class TorchOptimizerSpec:
    """An optimizer that is not yet tied to any parameters."""

    cls: type[optim.Optimizer]
    settings: dict[str, Any] = field(default_factory=dict)
    groups: list[dict[str, Any]] | None = None
    """The parameter groups, each with its parameters' names and its own settings."""
    factors: dict[str, float] = field(default_factory=dict)
    """`learningRateFactors`."""

    def build(
        self, network: nn.Module, make: Any = None, only_trainable: bool = False, fuse: bool = True
    ) -> optim.Optimizer:
        """Make the optimizer for this network. `make` stands in for its class."""
        named = dict(network.named_parameters())
        if not any(parameter.requires_grad for parameter in named.values()):
            raise ConfigError("model has no trainable parameters. To score it, use TorchModel.")
        wanted = {name for name, each in named.items() if each.requires_grad or not only_trainable}
        by_name, groups, factors = factors_by_name(self.factors, network), list[Any](), []
        for group in self.groups or [{"params": named}]:
            names = [name for name in group["params"] if name in wanted]
            for factor in sorted({by_name[name] for name in names} or {1.0}, key=_usual_first):
                groups.append(group | {"params": [named[n] for n in names if by_name[n] == factor]})
                factors.append(factor)
        settings = dict(self.settings)
        fusable = all(parameter.is_floating_point() for parameter in named.values())
        left_open = all(settings.get(key) is None for key in ("fused", "foreach"))
        if not fuse:
            takes = inspect.signature(self.cls).parameters
            settings |= {key: False for key in ("fused", "foreach") if key in takes}
        elif self.cls in (optim.Adam, optim.AdamW) and fusable and left_open:
            settings["fused"] = not settings.get("differentiable")
        try:
            optimizer = (make or self.cls)(groups, **settings)
        except Exception as error:
            raise ConfigError(
                f"Cannot make optimizer {self.cls.__name__} with {self.settings}. Check "
                f"optimizerParams and learningRate. {summarize(error)}"
            ) from error
        for group, factor in zip(optimizer.param_groups, factors, strict=True):
            if factor != 1:
                group.update(lr=group["lr"] * factor, rate_factor=factor)
        return optimizer


def factors_by_name(patterns: dict[str, float], network: nn.Module) -> dict[str, float]:
    """Give each parameter the factor of the last pattern that matches any of its names."""
    aliases = dict(network.named_parameters(remove_duplicate=False))
    chosen = {
        id(parameter): pattern
        for pattern in patterns
        for name, parameter in aliases.items()
        if fnmatchcase(name, pattern)
    }
    for pattern in (each for each in patterns if each not in chosen.values()):
        parts = dict.fromkeys(name.partition(".")[0] + ".*" * ("." in name) for name in aliases)
        is_hidden = any(fnmatchcase(name, pattern) for name in aliases)
        raise ConfigError(
            f"learningRateFactors has {pattern!r}, which "
            + (
                "later patterns overrule. Put it last."
                if is_hidden
                else f"matches no parameter. {suggest(pattern, parts)}"
            )
        )
    named = network.named_parameters()
    return {name: patterns.get(chosen.get(id(each), ""), 1.0) for name, each in named}


def _usual_first(factor: float) -> tuple[bool, float]:
    return factor != 1, -factor


def describe_optimizer(config: TrainConfig, model: Any) -> TorchOptimizerSpec:
    given = config.optimizer
    if isinstance(given, str):
        name = given.lower().replace("_", "")
        if name not in _NAMED:
            raise ConfigError(f"Unknown optimizer {given!r}. {suggest(given, _NAMED)}")
        spec = TorchOptimizerSpec(_NAMED[name])
    elif isinstance(given, type) and issubclass(given, optim.Optimizer):
        spec = TorchOptimizerSpec(given)
    elif isinstance(given, optim.Optimizer):
        spec = describe_instance(given, model, loss_parameters(config.losses))
    else:
        raise ConfigError(f"optimizer must be a name, or a torch class or instance, not {given!r}.")
    if issubclass(spec.cls, optim.LBFGS):
        raise ConfigError("optimizer LBFGS evaluates a batch many times, which is not supported.")
    check_keywords("optimizerParams", config.optimizer_params, spec.cls)
    rate = {} if config.learning_rate is None else {"lr": config.learning_rate}
    for key in (config.optimizer_params | rate) if spec.groups else ():
        if all(key in group for group in spec.groups or () if group["params"]):
            param = "learningRate" if key in rate else f"optimizerParams[{key!r}]"
            raise ConfigError(
                f"{param} would do nothing, since each of the optimizer's parameter groups has its "
                f"own {key!r}. Unset it, or leave {key!r} out of the groups that are to follow it."
            )
    return replace(
        spec, settings=spec.settings | config.optimizer_params | rate, factors=config.rate_factors
    )


def describe_instance(
    optimizer: optim.Optimizer, model: Any, of_losses: dict[str, nn.Parameter] | None = None
) -> TorchOptimizerSpec:
    """Describe it by its parameters' names. Any `of_losses` that it lacks join its first group."""
    takes = inspect.signature(type(optimizer)).parameters
    settings = {key: value for key, value in optimizer.defaults.items() if key in takes}
    names = {id(p): n for n, p in model.named_parameters()} if isinstance(model, nn.Module) else {}
    if names:
        names |= {id(parameter): name for name, parameter in (of_losses or {}).items()}
    groups = [
        {"params": [names.get(id(parameter)) for parameter in group["params"]]}
        | {
            key: value
            for key, value in group.items()
            if key not in ("params", "param_names", "initial_lr")
            and value != optimizer.defaults.get(key)
        }
        for group in optimizer.param_groups
    ]
    if all(None not in group["params"] for group in groups):
        listed = {name for group in groups for name in group["params"]}
        groups[0]["params"] += [name for name in of_losses or () if name not in listed]
        return TorchOptimizerSpec(type(optimizer), settings, groups)
    if len(groups) == 1 and not any(groups[0]["params"]):
        own = {
            key: value for key, value in groups[0].items() if key in settings and key != "params"
        }
        return TorchOptimizerSpec(type(optimizer), settings | own)
    raise ConfigError(
        "optimizer has parameter groups that are not those of model. Pass the very network that "
        "the optimizer was made for as model."
    )


class Schedule:
    """The learning rate over a fit: a linear warm-up, and then the `lrScheduler`."""

    def __init__(self, config: TrainConfig, optimizer: optim.Optimizer, steps: int) -> None:
        self._config, self._optimizer, self._warmup = config, optimizer, config.warmup_steps(steps)
        self._scheduler = _make_scheduler(config, optimizer, max(1, steps - self._warmup))
        self._on_plateau = isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau)
        self._full_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._steps = 0
        if self._warmup:
            self._warm_up()

    @property
    def rate(self) -> float:
        """The first group's learning rate, without its factor."""
        group = self._optimizer.param_groups[0]
        return float(group["lr"]) / (group.get("rate_factor") or 1)

    def after_step(self) -> None:
        self._steps += 1
        if self._steps <= self._warmup:
            self._warm_up()
        elif self._scheduler is not None and not self._on_plateau:
            self._scheduler.step()

    def after_epoch(self, loss: float) -> None:
        if self._on_plateau and self._steps >= self._warmup:
            self._scheduler.step(loss)

    def save(self) -> Any:
        return self._scheduler.state_dict() if hasattr(self._scheduler, "state_dict") else None

    def restore(self, first: dict[str, Any], steps: int) -> None:
        """Go on from rank 0's part of a checkpoint, which was written after so many steps."""
        # One of our own schedules is laid out anew if `epochs` has been raised.
        stretched = first["epochs"] != self._config.epochs
        anew = stretched and self._config.scheduler in ("cosine", "linear", "one_cycle")
        if anew or (self._scheduler is not None and first["scheduler"] is None):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The optimizer has not been stepped.
                for _ in range(steps):
                    self.after_step()
        elif self._scheduler is not None:
            self._scheduler.load_state_dict(first["scheduler"])
        self._steps = steps
        if not anew:
            for group, settings in zip(self._optimizer.param_groups, first["groups"], strict=True):
                group.update(settings)

    def _warm_up(self) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._full_rates, strict=False):
            group["lr"] = rate * self._steps / self._warmup


def _make_scheduler(config: TrainConfig, optimizer: optim.Optimizer, steps: int) -> Any:
    if config.scheduler is None:
        return None
    make: Any = config.scheduler
    settings: dict[str, Any] = {}
    if make == "cosine":
        make, settings = lr_scheduler.CosineAnnealingLR, {"T_max": steps}
    elif make == "linear":
        make = lr_scheduler.LinearLR
        settings = {"start_factor": 1.0, "end_factor": 0.0, "total_iters": steps}
    elif make == "one_cycle":
        make = lr_scheduler.OneCycleLR
        settings = {
            "max_lr": [group["lr"] for group in optimizer.param_groups],
            "total_steps": steps,
            "cycle_momentum": "betas" in optimizer.defaults
            or bool(optimizer.defaults.get("momentum")),
        }
    elif make == "plateau":
        make = lr_scheduler.ReduceLROnPlateau
    check_keywords("lrSchedulerParams", config.scheduler_params, make)
    try:
        scheduler = make(optimizer, **(settings | config.scheduler_arguments(make, steps)))
    except Exception as error:
        raise ConfigError(f"Cannot make the lrScheduler. {summarize(error)}") from error
    if not hasattr(scheduler, "step"):
        raise ConfigError(f"lrScheduler must return a torch scheduler, but returned {scheduler!r}.")
    return scheduler


def shadowed_params(config: TrainConfig, network: nn.Module, steps: int) -> list[str]:
    """Try the optimizer and its schedule, and warn of a rate that another Param overrules."""

    def first_rates(spec: TorchOptimizerSpec) -> list[Any]:
        Schedule(replace(config, warmup=0), optimizer := spec.build(network), steps)
        return [(group["lr"], group.get("initial_lr")) for group in optimizer.param_groups]

    spec, rate = config.optimizer, config.learning_rate
    rates, factors = first_rates(spec), factors_by_name(spec.factors, network)
    if not any(factors[name] for name, each in network.named_parameters() if each.requires_grad):
        raise ConfigError("learningRateFactors freezes all that could train. Leave some out.")
    squared = {pattern: factor**2 for pattern, factor in spec.factors.items()}
    if squared != spec.factors and rates == first_rates(replace(spec, factors=squared)):
        return [
            ignored.overruled_warning("learningRateFactors", "lrScheduler sets rates of its own")
        ]
    if rate and "lr" in config.optimizer_params:
        return [ignored.overruled_warning("optimizerParams['lr']", "learningRate is set")]
    if rate and rates == first_rates(replace(spec, settings=spec.settings | {"lr": rate / 2})):
        return [ignored.overruled_warning("learningRate", "lrScheduler sets rates of its own")]
    return []
