"""The Params that spread a network over workers, and the combinations that cannot work."""

from dataclasses import dataclass, field
from math import gcd

from spark_dl_ml._errors import ConfigError

SPLIT_NEEDS_OWN_GPUS = (
    "strategy 'fsdp', 'pipeline' and tensorParallel need a GPU for each worker, but some would "
    "share one, and NCCL refuses that. Lower numWorkers to the number of GPUs, or set device to "
    "'cpu'."
)


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    strategy: str = "ddp"
    cpu_offload: bool = False
    activation_checkpointing: bool = False
    tensor_plan: dict[str, str] = field(default_factory=dict)
    tensor_size: int | None = None
    compression: str | None = None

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
        return gcd(self.tensor_size or workers, workers) if self.tensor_plan else 1

    def replicas(self, workers: int) -> int:
        """Count the data-parallel replicas. Each has rows of its own, and consecutive ranks."""
        return workers // self.ranks_per_replica(workers)

    def check(self, workers: int, precision: str, compile: str) -> None:
        split = "tensorParallel" if self.tensor_plan else f"strategy {self.strategy!r}"
        rules = {
            "cpuOffload needs strategy='fsdp'. Set that too.": (
                self.cpu_offload and self.strategy != "fsdp"
            ),
            "tensorParallelSize is set, but tensorParallel is not. Name the layers to split.": (
                self.tensor_size and not self.tensor_plan
            ),
            f"tensorParallelSize is {self.tensor_size}, which does not divide numWorkers, "
            f"{workers}. Change one of them.": workers % (self.tensor_size or 1),
            f"tensorParallel cannot be combined with strategy {self.strategy!r}. Use 'ddp' "
            "or 'fsdp'.": self.tensor_plan and self.strategy not in ("ddp", "fsdp"),
            "activationCheckpointing cannot be combined with strategy 'pipeline'. Unset it, and "
            "raise accumulationSteps to save memory.": (
                self.activation_checkpointing and self.strategy == "pipeline"
            ),
            f"gradientCompression cannot be combined with {split}. Unset it.": (
                self.compression and self.splits_weights
            ),
            f"precision 'fp16' cannot be combined with {split}. Use 'bf16'.": (
                precision == "fp16" and self.splits_weights
            ),
            "precision 'fp16' cannot be combined with gradientCompression 'powersgd', which would "
            "remember an overflow. Use 'bf16'.": (
                precision == "fp16" and self.compression == "powersgd"
            ),
            f"compile {compile!r} cannot be combined with strategy, tensorParallel, "
            "activationCheckpointing or gradientCompression. Use 'auto'.": (
                compile not in ("auto", "off") and self != Parallelism()
            ),
        }
        for problem in filter(rules.get, rules):
            raise ConfigError(problem)
