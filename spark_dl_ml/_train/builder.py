"""Turns the `model` Param into a network to train, sized for the data."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from spark_dl_ml._network.builder import build_network, check_model, parameters_of, seeded
from spark_dl_ml._train.framework import TrainingFramework

FILLED_IN = ("input_shapes", "num_classes", "data_summary")


@dataclass(frozen=True)
class NetworkBuilder:
    framework: TrainingFramework
    model: Any
    params: dict[str, Any]
    seed: int
    spills: bool = False
    """Whether the weights may be too large for this process, and so stay on disk."""

    def __post_init__(self) -> None:
        check_model(self.framework, self.model, self.params)

    @property
    def needs(self) -> set[str]:
        """The arguments that must be filled in from the data."""
        if self.framework.is_network(self.model):
            return set()
        return set(FILLED_IN) & set(parameters_of(self.model)) - set(self.params)

    def build(self, facts: dict[str, Any]) -> Any:
        arguments = {name: facts[name] for name in self.needs} | self.params
        with self.framework.spilling() if self.spills else nullcontext():
            return build_network(self.framework, self.model, arguments, self.seed)

    def widen(self, network: Any) -> None:
        with self.framework.spilling() if self.spills else nullcontext():
            self.framework.widen(network)

    def seeded(self) -> AbstractContextManager[None]:
        return seeded(self.framework, self.seed)
