"""The Params that say how to train, as a worker gets them."""

from dataclasses import dataclass
from typing import Any

from spark_dl_ml._core.parallelism import Parallelism
from spark_dl_ml._errors import ConfigError, suggest

SCHEDULERS = ("cosine", "one_cycle", "plateau")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    losses: tuple[Any, ...]
    """One for each label. None stands for the loss that the model was compiled with."""
    loss_weights: tuple[float, ...] | None
    optimizer: Any
    optimizer_params: dict[str, Any]
    learning_rate: float | None
    scheduler: Any
    scheduler_params: dict[str, Any]
    metrics: list[Any]
    callbacks: list[Any]
    epochs: int
    batch_size: int
    accumulation_steps: int
    max_grad_norm: float | None
    shuffle: bool
    seed: int
    patience: int | None
    monitor: str
    greater_is_better: bool | None
    """Whether early stopping wants `monitor` high. It is None until the user or the fit says."""
    threshold: float
    workers: int
    device: str
    precision: str
    compile: str
    gpu_fast_paths: bool
    memory_limit: int | None
    parallelism: Parallelism

    def __post_init__(self) -> None:
        self.parallelism.check(self.workers, self.precision, self.compile)
        if self.precision == "int8":
            raise ConfigError("precision 'int8' is only for scoring. Set it on the fitted model.")
        if self.loss_weights is not None and len(self.loss_weights) != len(self.losses):
            raise ConfigError(
                f"lossWeights has {len(self.loss_weights)} entries, but there are "
                f"{len(self.losses)} labels. Give one for each."
            )
        if self.scheduler is None and self.scheduler_params:
            raise ConfigError("lrSchedulerParams is set, but lrScheduler is not. Set it too.")
        if isinstance(self.scheduler, str) and self.scheduler not in SCHEDULERS:
            raise ConfigError(
                f"Unknown lrScheduler {self.scheduler!r}. {suggest(self.scheduler, SCHEDULERS)}"
            )

    def metrics_for(self, label: int) -> list[Any]:
        """Return one label's metrics. `metrics` is one list for all labels, or a list for each."""
        if not any(isinstance(entry, list | tuple) for entry in self.metrics):
            return self.metrics
        if len(self.metrics) != len(self.losses):
            raise ConfigError(
                f"metrics has {len(self.metrics)} lists, but there are {len(self.losses)} labels. "
                "Give one list for each label, or a single flat list for all."
            )
        entry = self.metrics[label]
        return list(entry) if isinstance(entry, list | tuple) else [entry]

    def check_device(self, on_gpu: bool) -> None:
        if self.compile == "cuda_graph" and not on_gpu:
            raise ConfigError(
                "compile is 'cuda_graph', but this fit runs on CPUs. Give it a GPU, or set compile "
                "to 'auto'."
            )

    def steps(self, rows: int) -> int:
        """Count the optimizer steps in the whole fit."""
        return self.epochs * self.steps_per_epoch(rows)

    def steps_per_epoch(self, rows: int) -> int:
        return -(-rows // self.batch_size)


def check_precision(precision: str, float_type: str) -> None:
    if precision != "fp32" and float_type != "float32":
        raise ConfigError(
            f"precision is {precision!r}, which is for a float32 network, but this one is "
            f"{float_type}. Convert the network, or set precision to 'fp32'."
        )
