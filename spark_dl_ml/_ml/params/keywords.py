"""The Params as keyword arguments, for editors and type checkers. A test keeps them complete."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class OutputKeywords(TypedDict, total=False):
    predictionCol: str
    probabilityCol: str
    rawPredictionCol: str
    threshold: float
    thresholds: Sequence[float] | None
    labelIndexCol: str | None
    errorCol: str | None
    handleInvalid: Literal["error", "skip", "keep", "pass"]


class ScoringKeywords(OutputKeywords, total=False):
    featuresCol: str | None
    featuresCols: Sequence[str | Sequence[str]] | None
    inputShapes: Sequence[Sequence[int] | None] | None
    inputTypes: Sequence[str | None] | None
    preprocess: Callable[[dict[str, Any]], Any] | Mapping[str, Callable[[Any], Any]] | None
    predictStep: Callable[[Any, Any], Any] | None
    outputSchema: str | None
    task: Literal["auto", "classification", "multilabel", "regression", "raw"]
    inferenceBatchSize: int | None
    device: Literal["auto", "cpu", "cuda"]
    precision: Literal["fp32", "tf32", "bf16", "fp16", "int8"]


class ModelKeywords(ScoringKeywords, total=False):
    outputLayer: str | None
    labelCol: str


class ClusterKeywords(TypedDict, total=False):
    numWorkers: int
    coresPerWorker: int | None
    storePath: str | PathLike[str] | None
    storageOptions: Mapping[str, Any]
    dataBackend: Literal["arrow", "petastorm"]
    memoryLimit: int | str | None
    networkInterface: str | None
    checkpointPath: str | PathLike[str] | None
    forceResume: bool
    maxRestarts: int
    timeout: float
    logToMlflow: bool
    verbose: int


class EstimatorKeywords(ScoringKeywords, ClusterKeywords, total=False):
    model: Any
    modelParams: Mapping[str, Any]
    callbacks: Sequence[Any]
    epochs: int
    batchSize: int
    stepsPerEpoch: int | None
    augment: Callable[[Any], Any] | None
    shuffle: bool
    seed: int
    labelCol: str | None
    labelCols: Sequence[str] | None
    weightCol: str | None
    classWeight: Literal["balanced"] | Mapping[Any, float] | None
    validationIndicatorCol: str | None
    validationFraction: float | None
    earlyStoppingPatience: int | None
    earlyStoppingMetric: str
    greaterIsBetter: bool | None


class StepKeywords(EstimatorKeywords, total=False):
    loss: Any
    lossWeights: Sequence[float] | None
    optimizer: Any
    optimizerParams: Mapping[str, Any]
    learningRate: float | None
    lrScheduler: Literal["cosine", "linear", "one_cycle", "plateau"] | Callable[..., Any] | None
    lrSchedulerParams: Mapping[str, Any]
    metrics: Sequence[Any]
    accumulationSteps: int
    maxGradNorm: float | None
    compile: Literal["auto", "off", "cuda_graph", "inductor"]
    warmup: float


class TorchKeywords(StepKeywords, total=False):
    trainStep: Callable[[Any, Any], Any] | None
    learningRateFactors: Mapping[str, float]
    strategy: Literal["ddp", "zero1", "fsdp", "pipeline"]
    cpuOffload: bool
    activationCheckpointing: bool
    tensorParallel: Mapping[str, Literal["colwise", "rowwise"]]
    tensorParallelSize: int | None
    gradientCompression: Literal["fp16", "bf16", "powersgd"] | None


class KerasKeywords(StepKeywords, total=False):
    customObjects: Mapping[str, Any]


class LightningKeywords(EstimatorKeywords, total=False):
    trainerParams: Mapping[str, Any]
