"""The Params that say how to train, as a worker gets them."""

import inspect
import math
from dataclasses import dataclass, field
from typing import Any

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._train.param_fields import ParallelismFields, ParamFields

SCHEDULERS = ("cosine", "linear", "one_cycle", "plateau")
SPLIT_NEEDS_OWN_GPUS = (
    "strategy 'fsdp', 'pipeline' and tensorParallel need a GPU for each worker, but some would "
    "share one, and NCCL refuses that. Lower numWorkers to the number of GPUs, or set device to "
    "'cpu'."
)


@dataclass(frozen=True, kw_only=True)
class Parallelism(ParallelismFields):
    """How the network, its optimizer and its gradients are spread over the ranks."""

    @property
    def splits_weights(self) -> bool:
        return self.strategy in ("fsdp", "pipeline") or bool(self.tensor_plan)

    @property
    def needs_fresh_process(self) -> bool:
        """DTensor's caches outlive a process group, and PowerSGD fails on CPUs if it sees a GPU."""
        return self.splits_weights or self.compression == "powersgd"

    def ranks_per_replica(self, workers: int) -> int:
        """Count the ranks that share a replica. A restart may leave too few for `tensor_size`."""
        if self.strategy == "pipeline":
            return workers
        return math.gcd(self.tensor_size or workers, workers) if self.tensor_plan else 1

    def replicas(self, workers: int) -> int:
        """Count the data-parallel replicas. Each has rows of its own, and consecutive ranks."""
        return workers // self.ranks_per_replica(workers)

    def check(self, workers: int, precision: str, compile: str) -> None:
        split = "tensorParallel" if self.tensor_plan else f"strategy {self.strategy!r}"
        if self.cpu_offload and self.strategy != "fsdp":
            raise ConfigError("cpuOffload needs strategy='fsdp'. Set that too.")
        if self.tensor_size and not self.tensor_plan:
            raise ConfigError(
                "tensorParallelSize is set, but tensorParallel is not. Name the layers to split."
            )
        if workers % (self.tensor_size or 1):
            raise ConfigError(
                f"tensorParallelSize is {self.tensor_size}, which does not divide numWorkers, "
                f"{workers}. Change one of them."
            )
        if self.tensor_plan and self.strategy not in ("ddp", "fsdp"):
            _refuse("tensorParallel", f"strategy {self.strategy!r}", "Use 'ddp' or 'fsdp'.")
        if self.activation_checkpointing and self.strategy == "pipeline":
            remedy = "Unset it, and raise accumulationSteps to save memory."
            _refuse("activationCheckpointing", "strategy 'pipeline'", remedy)
        if self.compression and self.splits_weights:
            _refuse("gradientCompression", split, "Unset it.")
        if precision == "fp16" and self.splits_weights:
            _refuse("precision 'fp16'", split, "Use 'bf16'.")
        if precision == "fp16" and self.compression == "powersgd":
            other = "gradientCompression 'powersgd', which would remember an overflow"
            _refuse("precision 'fp16'", other, "Use 'bf16'.")
        if compile not in ("auto", "off") and self != Parallelism():
            other = "strategy, tensorParallel, activationCheckpointing or gradientCompression"
            _refuse(f"compile {compile!r}", other, "Use 'auto'.")


def _refuse(one: str, other: str, remedy: str) -> None:
    raise ConfigError(f"{one} cannot be combined with {other}. {remedy}")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(ParamFields):
    """What a rank trains by: a field for each Param that is declared with `config`, and these."""

    losses: tuple[Any, ...] = ()
    """One for each label. None leaves it to `step`, or to what a Keras model was compiled with."""
    step: Any = None
    """What computes the loss in place of `losses`: `trainStep`, or "model" for the network."""
    parallelism: Parallelism = field(default_factory=Parallelism)
    gpu_fast_paths: bool
    memory_limit: int | None
    weighs_metrics: bool = True
    """Whether metrics take `weightCol`. Like the next, it is known once the fit is planned."""
    class_weights: tuple[float, ...] | None = None
    """`classWeight` by class. A batch's weights hold it as a factor, which metrics leave out."""
    # Only Horovod's estimators set these.
    validation_steps: int | None = None
    label_shapes: tuple[tuple[int, ...], ...] | None = None
    input_names: tuple[str, ...] | None = None
    """The inputs' keys, if a step is to get a dict whatever `preprocess` returns."""
    preprocess_is_for_fit: bool = False
    """Whether the Model is to take the columns as they are."""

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
        return self.epoch_steps or -(-rows // self.batch_size)

    def warmup_steps(self, steps: int) -> int:
        """Count the steps of the warm-up, in a fit of so many."""
        return math.ceil(round(self.warmup * steps, 6) if self.warmup < 1 else self.warmup)

    def scheduler_arguments(self, function: Any, steps: int) -> dict[str, Any]:
        """Return `lrSchedulerParams`, and `total_steps` if nothing else gives the length."""
        given = getattr(function, "keywords", {}) | self.scheduler_params
        has_length = {"total_steps", "steps_per_epoch"} & given.keys()
        asks = not has_length and "total_steps" in inspect.signature(function).parameters
        return self.scheduler_params | ({"total_steps": steps} if asks else {})
