"""The fields of `TrainConfig` and `Parallelism` that hold Params.

`make params` writes this file from the Params' declarations. Do not edit it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import field
from typing import Any

@dataclass(frozen=True, kw_only=True)
class ParallelismFields:
    strategy: str = 'ddp'  # strategy
    cpu_offload: bool = False  # cpuOffload
    activation_checkpointing: bool = False  # activationCheckpointing
    tensor_plan: dict[str, str] = field(default_factory=lambda: {})  # tensorParallel
    tensor_size: int | None = None  # tensorParallelSize
    compression: str | None = None  # gradientCompression


@dataclass(frozen=True, kw_only=True)
class ParamFields:
    step: Callable[..., Any] | None = None  # trainStep
    rate_factors: dict[str, float] = field(default_factory=lambda: {})  # learningRateFactors
    losses: Any = None  # loss
    loss_weights: list[float] | None = None  # lossWeights
    optimizer: Any = None  # optimizer
    optimizer_params: dict[str, Any] = field(default_factory=lambda: {})  # optimizerParams
    learning_rate: float | None = None  # learningRate
    scheduler: Any = None  # lrScheduler
    scheduler_params: dict[str, Any] = field(default_factory=lambda: {})  # lrSchedulerParams
    warmup: int | float = 0  # warmup
    metrics: list[Any] = field(default_factory=lambda: [])  # metrics
    accumulation_steps: int = 1  # accumulationSteps
    max_grad_norm: float | None = None  # maxGradNorm
    compile: str = 'auto'  # compile
    epochs: int = 10  # epochs
    batch_size: int = 256  # batchSize
    epoch_steps: int | None = None  # stepsPerEpoch
    augment: Callable[..., Any] | None = None  # augment
    shuffle: bool = True  # shuffle
    seed: int = 0  # seed
    callbacks: list[Any] = field(default_factory=lambda: [])  # callbacks
    patience: int | None = None  # earlyStoppingPatience
    monitor: str = 'val_loss'  # earlyStoppingMetric
    greater_is_better: bool | None = None  # greaterIsBetter
    device: str = 'auto'  # device
    precision: str = 'fp32'  # precision
    threshold: float = 0.5  # threshold
    workers: int = 1  # numWorkers
    trainer_params: dict[str, Any] = field(default_factory=lambda: {})  # trainerParams
