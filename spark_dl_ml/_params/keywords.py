"""The Params as keyword arguments, for editors and type checkers. A test keeps them complete."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class OutputKeywords(TypedDict, total=False):
    predictionCol: str
    probabilityCol: str
    rawPredictionCol: str
    threshold: float
    handleInvalid: Literal["error", "skip", "keep"]


class ModelKeywords(OutputKeywords, total=False):
    featuresCol: str | None
    featuresCols: Sequence[str | Sequence[str]] | None
    inputShapes: Sequence[Sequence[int] | None] | None
    inputTypes: Sequence[str | None] | None
    preprocess: Callable[[dict[str, Any]], Any] | None
    task: Literal["auto", "classification", "multilabel", "regression", "raw"]
    inferenceBatchSize: int | None
    device: Literal["auto", "cpu", "cuda"]
    precision: Literal["fp32", "bf16", "fp16", "int8"]


class EstimatorKeywords(ModelKeywords, total=False):
    model: Any
    modelParams: Mapping[str, Any]
    loss: Any
    lossWeights: Sequence[float] | None
    optimizer: Any
    optimizerParams: Mapping[str, Any]
    learningRate: float | None
    lrScheduler: Literal["cosine", "one_cycle", "plateau"] | Callable[..., Any] | None
    lrSchedulerParams: Mapping[str, Any]
    metrics: Sequence[Any]
    callbacks: Sequence[Any]
    epochs: int
    batchSize: int
    accumulationSteps: int
    maxGradNorm: float | None
    compile: Literal["auto", "off", "cuda_graph", "inductor"]
    shuffle: bool
    seed: int
    labelCol: str | None
    labelCols: Sequence[str] | None
    weightCol: str | None
    validationIndicatorCol: str | None
    validationFraction: float | None
    earlyStoppingPatience: int | None
    earlyStoppingMetric: str
    greaterIsBetter: bool | None
    numWorkers: int
    storePath: str | PathLike[str] | None
    storageOptions: Mapping[str, Any]
    dataBackend: Literal["arrow", "petastorm"]
    memoryLimit: int | str | None
    networkInterface: str | None
    checkpointPath: str | PathLike[str] | None
    maxRestarts: int
    timeout: float
    logToMlflow: bool
    verbose: int


class TorchKeywords(EstimatorKeywords, total=False):
    strategy: Literal["ddp", "zero1", "fsdp"]
    cpuOffload: bool
    activationCheckpointing: bool
    tensorParallel: Mapping[str, Literal["colwise", "rowwise"]]
    tensorParallelSize: int | None
    gradientCompression: Literal["fp16", "bf16", "powersgd"] | None


class KerasKeywords(EstimatorKeywords, total=False):
    customObjects: Mapping[str, Any]
