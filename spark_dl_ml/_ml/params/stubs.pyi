# mypy: disable-error-code=override
"""The Params' keywords and accessors, for editors and type checkers.

`make params` writes this file from the Params' declarations. Do not edit it.
"""

from collections.abc import Callable
from collections.abc import Mapping
from collections.abc import Sequence
from os import PathLike
from pyspark.ml.param import Param
from spark_dl_ml._ml.params.auto_param import HasParams
from spark_dl_ml.horovod import SparkBackend
from spark_dl_ml.horovod import Store
from typing import Any
from typing import Literal
from typing import TypedDict
from typing_extensions import Self

class TorchParams:
    def getTrainStep(self) -> Callable[..., Any]: ...
    def setTrainStep(self, value: Callable[..., Any] | None) -> Self: ...
    def getLearningRateFactors(self) -> dict[str, float]: ...
    def setLearningRateFactors(self, value: Mapping[str, float] | None) -> Self: ...
    def getStrategy(self) -> str: ...
    def setStrategy(self, value: Literal['ddp', 'zero1', 'fsdp', 'pipeline'] | None) -> Self: ...
    def getCpuOffload(self) -> bool: ...
    def setCpuOffload(self, value: bool | None) -> Self: ...
    def getActivationCheckpointing(self) -> bool: ...
    def setActivationCheckpointing(self, value: bool | None) -> Self: ...
    def getTensorParallel(self) -> dict[str, str]: ...
    def setTensorParallel(self, value: Mapping[str, Literal['colwise', 'rowwise']] | None) -> Self: ...
    def getTensorParallelSize(self) -> int: ...
    def setTensorParallelSize(self, value: int | None) -> Self: ...
    def getGradientCompression(self) -> str: ...
    def setGradientCompression(self, value: Literal['fp16', 'bf16', 'powersgd'] | None) -> Self: ...

class StepParams:
    def getLoss(self) -> Any: ...
    def setLoss(self, value: Any) -> Self: ...
    def getLossWeights(self) -> list[float]: ...
    def setLossWeights(self, value: Sequence[float] | None) -> Self: ...
    def getOptimizer(self) -> Any: ...
    def setOptimizer(self, value: Any) -> Self: ...
    def getOptimizerParams(self) -> dict[str, Any]: ...
    def setOptimizerParams(self, value: Mapping[str, Any] | None) -> Self: ...
    def getLearningRate(self) -> float: ...
    def setLearningRate(self, value: float | None) -> Self: ...
    def getLrScheduler(self) -> Any: ...
    def setLrScheduler(self, value: str | Callable[..., Any] | None) -> Self: ...
    def getLrSchedulerParams(self) -> dict[str, Any]: ...
    def setLrSchedulerParams(self, value: Mapping[str, Any] | None) -> Self: ...
    def getWarmup(self) -> int | float: ...
    def setWarmup(self, value: float | None) -> Self: ...
    def getMetrics(self) -> list[Any]: ...
    def setMetrics(self, value: Sequence[Any] | None) -> Self: ...
    def getAccumulationSteps(self) -> int: ...
    def setAccumulationSteps(self, value: int | None) -> Self: ...
    def getMaxGradNorm(self) -> float: ...
    def setMaxGradNorm(self, value: float | None) -> Self: ...
    def getCompile(self) -> str: ...
    def setCompile(self, value: Literal['auto', 'off', 'cuda_graph', 'inductor'] | None) -> Self: ...

class NetworkParams:
    def getModel(self) -> Any: ...
    def setModel(self, value: Any) -> Self: ...
    def getModelParams(self) -> dict[str, Any]: ...
    def setModelParams(self, value: Mapping[str, Any] | None) -> Self: ...

class EpochParams:
    def getEpochs(self) -> int: ...
    def setEpochs(self, value: int | None) -> Self: ...
    def getBatchSize(self) -> int: ...
    def setBatchSize(self, value: int | None) -> Self: ...
    def getStepsPerEpoch(self) -> int: ...
    def setStepsPerEpoch(self, value: int | None) -> Self: ...
    def getAugment(self) -> Callable[..., Any]: ...
    def setAugment(self, value: Callable[..., Any] | None) -> Self: ...
    def getShuffle(self) -> bool: ...
    def setShuffle(self, value: bool | None) -> Self: ...
    def getSeed(self) -> int: ...
    def setSeed(self, value: int | None) -> Self: ...
    def getCallbacks(self) -> list[Any]: ...
    def setCallbacks(self, value: Sequence[Any] | None) -> Self: ...

class LabelParams:
    def getLabelCol(self) -> str: ...
    def setLabelCol(self, value: str | None) -> Self: ...
    def getLabelCols(self) -> list[str]: ...
    def setLabelCols(self, value: Sequence[str] | None) -> Self: ...
    def getWeightCol(self) -> str: ...
    def setWeightCol(self, value: str | None) -> Self: ...
    def getClassWeight(self) -> str | dict[Any, float]: ...
    def setClassWeight(self, value: Literal['balanced'] | Mapping[Any, float] | None) -> Self: ...
    def getValidationIndicatorCol(self) -> str: ...
    def setValidationIndicatorCol(self, value: str | None) -> Self: ...
    def getValidationFraction(self) -> float: ...
    def setValidationFraction(self, value: float | None) -> Self: ...
    def getEarlyStoppingPatience(self) -> int: ...
    def setEarlyStoppingPatience(self, value: int | None) -> Self: ...
    def getEarlyStoppingMetric(self) -> str: ...
    def setEarlyStoppingMetric(self, value: str | None) -> Self: ...
    def getGreaterIsBetter(self) -> bool: ...
    def setGreaterIsBetter(self, value: bool | None) -> Self: ...

class RunParams:
    def getTask(self) -> str: ...
    def setTask(self, value: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None) -> Self: ...
    def getDevice(self) -> str: ...
    def setDevice(self, value: Literal['auto', 'cpu', 'cuda'] | None) -> Self: ...
    def getPrecision(self) -> str: ...
    def setPrecision(self, value: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None) -> Self: ...
    def getInferenceBatchSize(self) -> int: ...
    def setInferenceBatchSize(self, value: int | None) -> Self: ...

class PredictStepParams:
    def getPredictStep(self) -> Callable[..., Any]: ...
    def setPredictStep(self, value: Callable[..., Any] | None) -> Self: ...
    def getOutputSchema(self) -> str: ...
    def setOutputSchema(self, value: str | None) -> Self: ...

class OutputParams:
    def getPredictionCol(self) -> str: ...
    def setPredictionCol(self, value: str | None) -> Self: ...
    def getProbabilityCol(self) -> str: ...
    def setProbabilityCol(self, value: str | None) -> Self: ...
    def getRawPredictionCol(self) -> str: ...
    def setRawPredictionCol(self, value: str | None) -> Self: ...
    def getPredictedLabelCol(self) -> str: ...
    def setPredictedLabelCol(self, value: str | None) -> Self: ...
    def getThreshold(self) -> float: ...
    def setThreshold(self, value: float | None) -> Self: ...
    def getThresholds(self) -> list[float]: ...
    def setThresholds(self, value: Sequence[float] | None) -> Self: ...
    def getLabelIndexCol(self) -> str: ...
    def setLabelIndexCol(self, value: str | None) -> Self: ...
    def getHandleInvalid(self) -> str: ...
    def setHandleInvalid(self, value: Literal['error', 'skip', 'keep', 'pass'] | None) -> Self: ...
    def getErrorCol(self) -> str: ...
    def setErrorCol(self, value: str | None) -> Self: ...

class FeatureParams:
    def getFeaturesCol(self) -> str: ...
    def setFeaturesCol(self, value: str | None) -> Self: ...
    def getFeaturesCols(self) -> list[str | list[str]]: ...
    def setFeaturesCols(self, value: Sequence[str | Sequence[str]] | None) -> Self: ...
    def getInputShapes(self) -> list[list[int] | None]: ...
    def setInputShapes(self, value: Sequence[Sequence[int] | None] | None) -> Self: ...
    def getInputTypes(self) -> list[str | None]: ...
    def setInputTypes(self, value: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None) -> Self: ...
    def getPreprocess(self) -> Any: ...
    def setPreprocess(self, value: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None) -> Self: ...

class ClusterParams:
    def getNumWorkers(self) -> int: ...
    def setNumWorkers(self, value: int | None) -> Self: ...
    def getCoresPerWorker(self) -> int: ...
    def setCoresPerWorker(self, value: int | None) -> Self: ...
    def getNetworkInterface(self) -> str: ...
    def setNetworkInterface(self, value: str | None) -> Self: ...
    def getStorePath(self) -> str: ...
    def setStorePath(self, value: str | PathLike[str] | None) -> Self: ...
    def getStorageOptions(self) -> Mapping[str, Any]: ...
    def setStorageOptions(self, value: Mapping[str, Any] | None) -> Self: ...
    def getDataBackend(self) -> str: ...
    def setDataBackend(self, value: Literal['arrow', 'petastorm'] | None) -> Self: ...
    def getMemoryLimit(self) -> int | str: ...
    def setMemoryLimit(self, value: int | str | None) -> Self: ...
    def getLogToMlflow(self) -> bool: ...
    def setLogToMlflow(self, value: bool | None) -> Self: ...
    def getVerbose(self) -> int: ...
    def setVerbose(self, value: int | None) -> Self: ...

class RecoveryParams:
    def getCheckpointPath(self) -> str: ...
    def setCheckpointPath(self, value: str | PathLike[str] | None) -> Self: ...
    def getForceResume(self) -> bool: ...
    def setForceResume(self, value: bool | None) -> Self: ...
    def getMaxRestarts(self) -> int: ...
    def setMaxRestarts(self, value: int | None) -> Self: ...
    def getTimeout(self) -> float: ...
    def setTimeout(self, value: float | None) -> Self: ...

class TorchEstimator(HasParams):
    def __init__(
        self,
        *,
        trainStep: Callable[..., Any] | None = None,
        learningRateFactors: Mapping[str, float] | None = {},
        strategy: Literal['ddp', 'zero1', 'fsdp', 'pipeline'] | None = 'ddp',
        cpuOffload: bool | None = False,
        activationCheckpointing: bool | None = False,
        tensorParallel: Mapping[str, Literal['colwise', 'rowwise']] | None = {},
        tensorParallelSize: int | None = None,
        gradientCompression: Literal['fp16', 'bf16', 'powersgd'] | None = None,
        loss: Any = None,
        lossWeights: Sequence[float] | None = None,
        optimizer: Any = 'adam',
        optimizerParams: Mapping[str, Any] | None = {},
        learningRate: float | None = None,
        lrScheduler: str | Callable[..., Any] | None = None,
        lrSchedulerParams: Mapping[str, Any] | None = {},
        warmup: float | None = 0,
        metrics: Sequence[Any] | None = [],
        accumulationSteps: int | None = 1,
        maxGradNorm: float | None = None,
        compile: Literal['auto', 'off', 'cuda_graph', 'inductor'] | None = 'auto',
        model: Any = None,
        modelParams: Mapping[str, Any] | None = {},
        epochs: int | None = 10,
        batchSize: int | None = 256,
        stepsPerEpoch: int | None = None,
        augment: Callable[..., Any] | None = None,
        shuffle: bool | None = True,
        seed: int | None = 0,
        callbacks: Sequence[Any] | None = [],
        labelCol: str | None = 'label',
        labelCols: Sequence[str] | None = None,
        weightCol: str | None = None,
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = None,
        validationIndicatorCol: str | None = None,
        validationFraction: float | None = None,
        earlyStoppingPatience: int | None = None,
        earlyStoppingMetric: str | None = 'val_loss',
        greaterIsBetter: bool | None = None,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = 'auto',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = 'fp32',
        inferenceBatchSize: int | None = None,
        predictStep: Callable[..., Any] | None = None,
        outputSchema: str | None = None,
        predictionCol: str | None = 'prediction',
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        predictedLabelCol: str | None = None,
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = 'error',
        errorCol: str | None = None,
        featuresCol: str | None = 'features',
        featuresCols: Sequence[str | Sequence[str]] | None = None,
        inputShapes: Sequence[Sequence[int] | None] | None = None,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = None,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        numWorkers: int | None = 1,
        coresPerWorker: int | None = None,
        networkInterface: str | None = None,
        storePath: str | PathLike[str] | None = None,
        storageOptions: Mapping[str, Any] | None = {},
        dataBackend: Literal['arrow', 'petastorm'] | None = 'arrow',
        memoryLimit: int | str | None = None,
        logToMlflow: bool | None = True,
        verbose: int | None = 1,
        checkpointPath: str | PathLike[str] | None = None,
        forceResume: bool | None = False,
        maxRestarts: int | None = 2,
        timeout: float | None = 600,
    ) -> None: ...
    def setParams(
        self,
        *,
        trainStep: Callable[..., Any] | None = ...,
        learningRateFactors: Mapping[str, float] | None = ...,
        strategy: Literal['ddp', 'zero1', 'fsdp', 'pipeline'] | None = ...,
        cpuOffload: bool | None = ...,
        activationCheckpointing: bool | None = ...,
        tensorParallel: Mapping[str, Literal['colwise', 'rowwise']] | None = ...,
        tensorParallelSize: int | None = ...,
        gradientCompression: Literal['fp16', 'bf16', 'powersgd'] | None = ...,
        loss: Any = ...,
        lossWeights: Sequence[float] | None = ...,
        optimizer: Any = ...,
        optimizerParams: Mapping[str, Any] | None = ...,
        learningRate: float | None = ...,
        lrScheduler: str | Callable[..., Any] | None = ...,
        lrSchedulerParams: Mapping[str, Any] | None = ...,
        warmup: float | None = ...,
        metrics: Sequence[Any] | None = ...,
        accumulationSteps: int | None = ...,
        maxGradNorm: float | None = ...,
        compile: Literal['auto', 'off', 'cuda_graph', 'inductor'] | None = ...,
        model: Any = ...,
        modelParams: Mapping[str, Any] | None = ...,
        epochs: int | None = ...,
        batchSize: int | None = ...,
        stepsPerEpoch: int | None = ...,
        augment: Callable[..., Any] | None = ...,
        shuffle: bool | None = ...,
        seed: int | None = ...,
        callbacks: Sequence[Any] | None = ...,
        labelCol: str | None = ...,
        labelCols: Sequence[str] | None = ...,
        weightCol: str | None = ...,
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = ...,
        validationIndicatorCol: str | None = ...,
        validationFraction: float | None = ...,
        earlyStoppingPatience: int | None = ...,
        earlyStoppingMetric: str | None = ...,
        greaterIsBetter: bool | None = ...,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = ...,
        inferenceBatchSize: int | None = ...,
        predictStep: Callable[..., Any] | None = ...,
        outputSchema: str | None = ...,
        predictionCol: str | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        predictedLabelCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = ...,
        errorCol: str | None = ...,
        featuresCol: str | None = ...,
        featuresCols: Sequence[str | Sequence[str]] | None = ...,
        inputShapes: Sequence[Sequence[int] | None] | None = ...,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = ...,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = ...,
        numWorkers: int | None = ...,
        coresPerWorker: int | None = ...,
        networkInterface: str | None = ...,
        storePath: str | PathLike[str] | None = ...,
        storageOptions: Mapping[str, Any] | None = ...,
        dataBackend: Literal['arrow', 'petastorm'] | None = ...,
        memoryLimit: int | str | None = ...,
        logToMlflow: bool | None = ...,
        verbose: int | None = ...,
        checkpointPath: str | PathLike[str] | None = ...,
        forceResume: bool | None = ...,
        maxRestarts: int | None = ...,
        timeout: float | None = ...,
    ) -> Self: ...

class KerasParams:
    def getCustomObjects(self) -> dict[str, Any]: ...
    def setCustomObjects(self, value: Mapping[str, Any] | None) -> Self: ...

class KerasEstimator(HasParams):
    def __init__(
        self,
        *,
        customObjects: Mapping[str, Any] | None = {},
        loss: Any = None,
        lossWeights: Sequence[float] | None = None,
        optimizer: Any = None,
        optimizerParams: Mapping[str, Any] | None = {},
        learningRate: float | None = None,
        lrScheduler: str | Callable[..., Any] | None = None,
        lrSchedulerParams: Mapping[str, Any] | None = {},
        warmup: float | None = 0,
        metrics: Sequence[Any] | None = [],
        accumulationSteps: int | None = 1,
        maxGradNorm: float | None = None,
        compile: Literal['auto', 'off', 'cuda_graph', 'inductor'] | None = 'auto',
        model: Any = None,
        modelParams: Mapping[str, Any] | None = {},
        epochs: int | None = 10,
        batchSize: int | None = 256,
        stepsPerEpoch: int | None = None,
        augment: Callable[..., Any] | None = None,
        shuffle: bool | None = True,
        seed: int | None = 0,
        callbacks: Sequence[Any] | None = [],
        labelCol: str | None = 'label',
        labelCols: Sequence[str] | None = None,
        weightCol: str | None = None,
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = None,
        validationIndicatorCol: str | None = None,
        validationFraction: float | None = None,
        earlyStoppingPatience: int | None = None,
        earlyStoppingMetric: str | None = 'val_loss',
        greaterIsBetter: bool | None = None,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = 'auto',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = 'fp32',
        inferenceBatchSize: int | None = None,
        predictStep: Callable[..., Any] | None = None,
        outputSchema: str | None = None,
        predictionCol: str | None = 'prediction',
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        predictedLabelCol: str | None = None,
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = 'error',
        errorCol: str | None = None,
        featuresCol: str | None = 'features',
        featuresCols: Sequence[str | Sequence[str]] | None = None,
        inputShapes: Sequence[Sequence[int] | None] | None = None,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = None,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        numWorkers: int | None = 1,
        coresPerWorker: int | None = None,
        networkInterface: str | None = None,
        storePath: str | PathLike[str] | None = None,
        storageOptions: Mapping[str, Any] | None = {},
        dataBackend: Literal['arrow', 'petastorm'] | None = 'arrow',
        memoryLimit: int | str | None = None,
        logToMlflow: bool | None = True,
        verbose: int | None = 1,
        checkpointPath: str | PathLike[str] | None = None,
        forceResume: bool | None = False,
        maxRestarts: int | None = 2,
        timeout: float | None = 600,
    ) -> None: ...
    def setParams(
        self,
        *,
        customObjects: Mapping[str, Any] | None = ...,
        loss: Any = ...,
        lossWeights: Sequence[float] | None = ...,
        optimizer: Any = ...,
        optimizerParams: Mapping[str, Any] | None = ...,
        learningRate: float | None = ...,
        lrScheduler: str | Callable[..., Any] | None = ...,
        lrSchedulerParams: Mapping[str, Any] | None = ...,
        warmup: float | None = ...,
        metrics: Sequence[Any] | None = ...,
        accumulationSteps: int | None = ...,
        maxGradNorm: float | None = ...,
        compile: Literal['auto', 'off', 'cuda_graph', 'inductor'] | None = ...,
        model: Any = ...,
        modelParams: Mapping[str, Any] | None = ...,
        epochs: int | None = ...,
        batchSize: int | None = ...,
        stepsPerEpoch: int | None = ...,
        augment: Callable[..., Any] | None = ...,
        shuffle: bool | None = ...,
        seed: int | None = ...,
        callbacks: Sequence[Any] | None = ...,
        labelCol: str | None = ...,
        labelCols: Sequence[str] | None = ...,
        weightCol: str | None = ...,
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = ...,
        validationIndicatorCol: str | None = ...,
        validationFraction: float | None = ...,
        earlyStoppingPatience: int | None = ...,
        earlyStoppingMetric: str | None = ...,
        greaterIsBetter: bool | None = ...,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = ...,
        inferenceBatchSize: int | None = ...,
        predictStep: Callable[..., Any] | None = ...,
        outputSchema: str | None = ...,
        predictionCol: str | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        predictedLabelCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = ...,
        errorCol: str | None = ...,
        featuresCol: str | None = ...,
        featuresCols: Sequence[str | Sequence[str]] | None = ...,
        inputShapes: Sequence[Sequence[int] | None] | None = ...,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = ...,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = ...,
        numWorkers: int | None = ...,
        coresPerWorker: int | None = ...,
        networkInterface: str | None = ...,
        storePath: str | PathLike[str] | None = ...,
        storageOptions: Mapping[str, Any] | None = ...,
        dataBackend: Literal['arrow', 'petastorm'] | None = ...,
        memoryLimit: int | str | None = ...,
        logToMlflow: bool | None = ...,
        verbose: int | None = ...,
        checkpointPath: str | PathLike[str] | None = ...,
        forceResume: bool | None = ...,
        maxRestarts: int | None = ...,
        timeout: float | None = ...,
    ) -> Self: ...

class LightningParams:
    def getTrainerParams(self) -> dict[str, Any]: ...
    def setTrainerParams(self, value: Mapping[str, Any] | None) -> Self: ...

class LightningEstimator(HasParams):
    def __init__(
        self,
        *,
        trainerParams: Mapping[str, Any] | None = {},
        model: Any = None,
        modelParams: Mapping[str, Any] | None = {},
        epochs: int | None = 10,
        batchSize: int | None = 256,
        stepsPerEpoch: int | None = None,
        augment: Callable[..., Any] | None = None,
        shuffle: bool | None = True,
        seed: int | None = 0,
        callbacks: Sequence[Any] | None = [],
        labelCol: str | None = 'label',
        labelCols: Sequence[str] | None = None,
        weightCol: str | None = None,
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = None,
        validationIndicatorCol: str | None = None,
        validationFraction: float | None = None,
        earlyStoppingPatience: int | None = None,
        earlyStoppingMetric: str | None = 'val_loss',
        greaterIsBetter: bool | None = None,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = 'auto',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = 'fp32',
        inferenceBatchSize: int | None = None,
        predictStep: Callable[..., Any] | None = None,
        outputSchema: str | None = None,
        predictionCol: str | None = 'prediction',
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        predictedLabelCol: str | None = None,
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = 'error',
        errorCol: str | None = None,
        featuresCol: str | None = 'features',
        featuresCols: Sequence[str | Sequence[str]] | None = None,
        inputShapes: Sequence[Sequence[int] | None] | None = None,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = None,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        numWorkers: int | None = 1,
        coresPerWorker: int | None = None,
        networkInterface: str | None = None,
        storePath: str | PathLike[str] | None = None,
        storageOptions: Mapping[str, Any] | None = {},
        dataBackend: Literal['arrow', 'petastorm'] | None = 'arrow',
        memoryLimit: int | str | None = None,
        logToMlflow: bool | None = True,
        verbose: int | None = 1,
        checkpointPath: str | PathLike[str] | None = None,
        forceResume: bool | None = False,
        maxRestarts: int | None = 2,
        timeout: float | None = 600,
    ) -> None: ...
    def setParams(
        self,
        *,
        trainerParams: Mapping[str, Any] | None = ...,
        model: Any = ...,
        modelParams: Mapping[str, Any] | None = ...,
        epochs: int | None = ...,
        batchSize: int | None = ...,
        stepsPerEpoch: int | None = ...,
        augment: Callable[..., Any] | None = ...,
        shuffle: bool | None = ...,
        seed: int | None = ...,
        callbacks: Sequence[Any] | None = ...,
        labelCol: str | None = ...,
        labelCols: Sequence[str] | None = ...,
        weightCol: str | None = ...,
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = ...,
        validationIndicatorCol: str | None = ...,
        validationFraction: float | None = ...,
        earlyStoppingPatience: int | None = ...,
        earlyStoppingMetric: str | None = ...,
        greaterIsBetter: bool | None = ...,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = ...,
        inferenceBatchSize: int | None = ...,
        predictStep: Callable[..., Any] | None = ...,
        outputSchema: str | None = ...,
        predictionCol: str | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        predictedLabelCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = ...,
        errorCol: str | None = ...,
        featuresCol: str | None = ...,
        featuresCols: Sequence[str | Sequence[str]] | None = ...,
        inputShapes: Sequence[Sequence[int] | None] | None = ...,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = ...,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = ...,
        numWorkers: int | None = ...,
        coresPerWorker: int | None = ...,
        networkInterface: str | None = ...,
        storePath: str | PathLike[str] | None = ...,
        storageOptions: Mapping[str, Any] | None = ...,
        dataBackend: Literal['arrow', 'petastorm'] | None = ...,
        memoryLimit: int | str | None = ...,
        logToMlflow: bool | None = ...,
        verbose: int | None = ...,
        checkpointPath: str | PathLike[str] | None = ...,
        forceResume: bool | None = ...,
        maxRestarts: int | None = ...,
        timeout: float | None = ...,
    ) -> Self: ...

class ModelOnlyParams:
    def getOutputLayer(self) -> str: ...
    def setOutputLayer(self, value: str | None) -> Self: ...
    def getLabelCol(self) -> str: ...
    def setLabelCol(self, value: str | None) -> Self: ...

class NetworkModelKeywords(TypedDict, total=False):
    outputLayer: str | None
    labelCol: str | None
    task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None
    device: Literal['auto', 'cpu', 'cuda'] | None
    precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None
    inferenceBatchSize: int | None
    predictStep: Callable[..., Any] | None
    outputSchema: str | None
    predictionCol: str | None
    probabilityCol: str | None
    rawPredictionCol: str | None
    predictedLabelCol: str | None
    threshold: float | None
    thresholds: Sequence[float] | None
    labelIndexCol: str | None
    handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None
    errorCol: str | None
    featuresCol: str | None
    featuresCols: Sequence[str | Sequence[str]] | None
    inputShapes: Sequence[Sequence[int] | None] | None
    inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None
    preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None

class NetworkModel(HasParams):
    def __init__(
        self,
        *,
        model: Any = None,
        outputLayer: str | None = None,
        labelCol: str | None = 'label',
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = 'raw',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = 'fp32',
        inferenceBatchSize: int | None = None,
        predictStep: Callable[..., Any] | None = None,
        outputSchema: str | None = None,
        predictionCol: str | None = 'prediction',
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        predictedLabelCol: str | None = None,
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = 'error',
        errorCol: str | None = None,
        featuresCol: str | None = 'features',
        featuresCols: Sequence[str | Sequence[str]] | None = None,
        inputShapes: Sequence[Sequence[int] | None] | None = None,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = None,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    ) -> None: ...
    def setParams(
        self,
        *,
        outputLayer: str | None = ...,
        labelCol: str | None = ...,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = ...,
        inferenceBatchSize: int | None = ...,
        predictStep: Callable[..., Any] | None = ...,
        outputSchema: str | None = ...,
        predictionCol: str | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        predictedLabelCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = ...,
        errorCol: str | None = ...,
        featuresCol: str | None = ...,
        featuresCols: Sequence[str | Sequence[str]] | None = ...,
        inputShapes: Sequence[Sequence[int] | None] | None = ...,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = ...,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = ...,
    ) -> Self: ...

class EnsembleModelKeywords(TypedDict, total=False):
    predictionCol: str | None
    probabilityCol: str | None
    rawPredictionCol: str | None
    predictedLabelCol: str | None
    threshold: float | None
    thresholds: Sequence[float] | None
    labelIndexCol: str | None
    handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None
    errorCol: str | None

class EnsembleModel(HasParams):
    def __init__(
        self,
        *,
        models: Any = None,
        predictionCol: str | None = 'prediction',
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        predictedLabelCol: str | None = None,
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = 'error',
        errorCol: str | None = None,
    ) -> None: ...
    def setParams(
        self,
        *,
        predictionCol: str | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        predictedLabelCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = ...,
        errorCol: str | None = ...,
    ) -> Self: ...

class HalvingSearch(HasParams):
    def __init__(
        self,
        *,
        estimator: Any = None,
        estimatorParamMaps: Sequence[dict[Param, Any]] | None = None,
        metric: str | None = 'val_loss',
        greaterIsBetter: bool | None = None,
        minEpochs: int | None = 1,
        reductionFactor: float | None = 3,
    ) -> None: ...
    def setParams(
        self,
        *,
        estimator: Any = ...,
        estimatorParamMaps: Sequence[dict[Param, Any]] | None = ...,
        metric: str | None = ...,
        greaterIsBetter: bool | None = ...,
        minEpochs: int | None = ...,
        reductionFactor: float | None = ...,
    ) -> Self: ...
    def getEstimator(self) -> Any: ...
    def setEstimator(self, value: Any) -> Self: ...
    def getEstimatorParamMaps(self) -> list[dict[Param, Any]]: ...
    def setEstimatorParamMaps(self, value: Sequence[dict[Param, Any]] | None) -> Self: ...
    def getMetric(self) -> str: ...
    def setMetric(self, value: str | None) -> Self: ...
    def getGreaterIsBetter(self) -> bool: ...
    def setGreaterIsBetter(self, value: bool | None) -> Self: ...
    def getMinEpochs(self) -> int: ...
    def setMinEpochs(self, value: int | None) -> Self: ...
    def getReductionFactor(self) -> float: ...
    def setReductionFactor(self, value: float | None) -> Self: ...

class PretrainedParams:
    def getModel(self) -> str: ...
    def setModel(self, value: str | PathLike[str] | None) -> Self: ...
    def getRevision(self) -> str: ...
    def setRevision(self, value: str | None) -> Self: ...
    def getTrustRemoteCode(self) -> bool: ...
    def setTrustRemoteCode(self, value: bool | None) -> Self: ...
    def getFeaturesCol(self) -> str: ...
    def setFeaturesCol(self, value: str | None) -> Self: ...
    def getPromptTemplate(self) -> str: ...
    def setPromptTemplate(self, value: str | None) -> Self: ...
    def getPredictionCol(self) -> str: ...
    def setPredictionCol(self, value: str | None) -> Self: ...
    def getHandleInvalid(self) -> str: ...
    def setHandleInvalid(self, value: Literal['error', 'skip', 'keep'] | None) -> Self: ...
    def getErrorCol(self) -> str: ...
    def setErrorCol(self, value: str | None) -> Self: ...
    def getInferenceBatchSize(self) -> int: ...
    def setInferenceBatchSize(self, value: int | None) -> Self: ...
    def getDevice(self) -> str: ...
    def setDevice(self, value: Literal['auto', 'cpu', 'cuda'] | None) -> Self: ...
    def getPrecision(self) -> str: ...
    def setPrecision(self, value: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16'] | None) -> Self: ...

class GenerationParams:
    def getSystemPrompt(self) -> str: ...
    def setSystemPrompt(self, value: str | None) -> Self: ...
    def getChat(self) -> str | bool: ...
    def setChat(self, value: Literal['auto'] | bool | None) -> Self: ...
    def getOutputSchema(self) -> str: ...
    def setOutputSchema(self, value: str | None) -> Self: ...
    def getChoices(self) -> list[str]: ...
    def setChoices(self, value: Sequence[str] | None) -> Self: ...
    def getFinishReasonCol(self) -> str: ...
    def setFinishReasonCol(self, value: str | None) -> Self: ...
    def getMaxNewTokens(self) -> int: ...
    def setMaxNewTokens(self, value: int | None) -> Self: ...
    def getGenerateParams(self) -> dict[str, Any]: ...
    def setGenerateParams(self, value: Any) -> Self: ...

class HuggingFaceParams:
    def getFeaturesCols(self) -> list[str | list[str]]: ...
    def setFeaturesCols(self, value: Sequence[str | Sequence[str]] | None) -> Self: ...
    def getProbabilityCol(self) -> str: ...
    def setProbabilityCol(self, value: str | None) -> Self: ...
    def getRawPredictionCol(self) -> str: ...
    def setRawPredictionCol(self, value: str | None) -> Self: ...
    def getPredictedLabelCol(self) -> str: ...
    def setPredictedLabelCol(self, value: str | None) -> Self: ...
    def getThreshold(self) -> float: ...
    def setThreshold(self, value: float | None) -> Self: ...
    def getThresholds(self) -> list[float]: ...
    def setThresholds(self, value: Sequence[float] | None) -> Self: ...
    def getLabelIndexCol(self) -> str: ...
    def setLabelIndexCol(self, value: str | None) -> Self: ...

class HuggingFaceEstimator(HasParams):
    def __init__(
        self,
        *,
        model: str | PathLike[str] | None = None,
        revision: str | None = None,
        trustRemoteCode: bool | None = False,
        featuresCol: str | None = 'features',
        promptTemplate: str | None = None,
        predictionCol: str | None = 'prediction',
        handleInvalid: Literal['error', 'skip', 'keep'] | None = 'error',
        errorCol: str | None = None,
        inferenceBatchSize: int | None = None,
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16'] | None = 'auto',
        systemPrompt: str | None = None,
        chat: Literal['auto'] | bool | None = 'auto',
        outputSchema: str | None = None,
        choices: Sequence[str] | None = None,
        finishReasonCol: str | None = None,
        maxNewTokens: int | None = 64,
        generateParams: Any = {},
        featuresCols: Sequence[str | Sequence[str]] | None = None,
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        predictedLabelCol: str | None = 'predictedLabel',
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        checkpointPath: str | PathLike[str] | None = None,
        forceResume: bool | None = False,
        maxRestarts: int | None = 2,
        timeout: float | None = 600,
        numWorkers: int | None = 1,
        coresPerWorker: int | None = None,
        networkInterface: str | None = None,
        storePath: str | PathLike[str] | None = None,
        storageOptions: Mapping[str, Any] | None = {},
        dataBackend: Literal['arrow', 'petastorm'] | None = 'arrow',
        memoryLimit: int | str | None = None,
        logToMlflow: bool | None = True,
        verbose: int | None = 1,
        task: Literal['text-classification', 'image-classification', 'token-classification', 'text-generation'] | None = None,
        labelCol: str | None = 'label',
        problemType: Literal['classification', 'regression'] | None = None,
        lora: int | Mapping[str, Any] | None = None,
        epochs: int | None = None,
        batchSize: int | None = None,
        learningRate: float | None = None,
        learningRateFactors: Mapping[str, float] | None = {},
        validationFraction: float | None = 0.1,
        earlyStoppingPatience: int | None = None,
        earlyStoppingMetric: str | None = 'val_loss',
        optimizer: Any = 'adamw',
        lrScheduler: str | Callable[..., Any] | None = 'linear',
        warmup: float | None = 0.1,
        maxGradNorm: float | None = 1.0,
        optimizerParams: Mapping[str, Any] | None = {},
        accumulationSteps: int | None = 1,
        metrics: Sequence[Any] | None = [],
        greaterIsBetter: bool | None = None,
        validationIndicatorCol: str | None = None,
        weightCol: str | None = None,
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = None,
        stepsPerEpoch: int | None = None,
        augment: Callable[..., Any] | None = None,
        shuffle: bool | None = True,
        seed: int | None = 0,
        callbacks: Sequence[Any] | None = [],
        strategy: Literal['ddp', 'zero1', 'fsdp', 'pipeline'] | None = 'ddp',
        activationCheckpointing: bool | None = False,
    ) -> None: ...
    def setParams(
        self,
        *,
        model: str | PathLike[str] | None = ...,
        revision: str | None = ...,
        trustRemoteCode: bool | None = ...,
        featuresCol: str | None = ...,
        promptTemplate: str | None = ...,
        predictionCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep'] | None = ...,
        errorCol: str | None = ...,
        inferenceBatchSize: int | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16'] | None = ...,
        systemPrompt: str | None = ...,
        chat: Literal['auto'] | bool | None = ...,
        outputSchema: str | None = ...,
        choices: Sequence[str] | None = ...,
        finishReasonCol: str | None = ...,
        maxNewTokens: int | None = ...,
        generateParams: Any = ...,
        featuresCols: Sequence[str | Sequence[str]] | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        predictedLabelCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        checkpointPath: str | PathLike[str] | None = ...,
        forceResume: bool | None = ...,
        maxRestarts: int | None = ...,
        timeout: float | None = ...,
        numWorkers: int | None = ...,
        coresPerWorker: int | None = ...,
        networkInterface: str | None = ...,
        storePath: str | PathLike[str] | None = ...,
        storageOptions: Mapping[str, Any] | None = ...,
        dataBackend: Literal['arrow', 'petastorm'] | None = ...,
        memoryLimit: int | str | None = ...,
        logToMlflow: bool | None = ...,
        verbose: int | None = ...,
        task: Literal['text-classification', 'image-classification', 'token-classification', 'text-generation'] | None = ...,
        labelCol: str | None = ...,
        problemType: Literal['classification', 'regression'] | None = ...,
        lora: int | Mapping[str, Any] | None = ...,
        epochs: int | None = ...,
        batchSize: int | None = ...,
        learningRate: float | None = ...,
        learningRateFactors: Mapping[str, float] | None = ...,
        validationFraction: float | None = ...,
        earlyStoppingPatience: int | None = ...,
        earlyStoppingMetric: str | None = ...,
        optimizer: Any = ...,
        lrScheduler: str | Callable[..., Any] | None = ...,
        warmup: float | None = ...,
        maxGradNorm: float | None = ...,
        optimizerParams: Mapping[str, Any] | None = ...,
        accumulationSteps: int | None = ...,
        metrics: Sequence[Any] | None = ...,
        greaterIsBetter: bool | None = ...,
        validationIndicatorCol: str | None = ...,
        weightCol: str | None = ...,
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = ...,
        stepsPerEpoch: int | None = ...,
        augment: Callable[..., Any] | None = ...,
        shuffle: bool | None = ...,
        seed: int | None = ...,
        callbacks: Sequence[Any] | None = ...,
        strategy: Literal['ddp', 'zero1', 'fsdp', 'pipeline'] | None = ...,
        activationCheckpointing: bool | None = ...,
    ) -> Self: ...
    def getTask(self) -> str: ...
    def setTask(self, value: Literal['text-classification', 'image-classification', 'token-classification', 'text-generation'] | None) -> Self: ...
    def getLabelCol(self) -> str: ...
    def setLabelCol(self, value: str | None) -> Self: ...
    def getProblemType(self) -> str: ...
    def setProblemType(self, value: Literal['classification', 'regression'] | None) -> Self: ...
    def getLora(self) -> int | dict[str, Any]: ...
    def setLora(self, value: int | Mapping[str, Any] | None) -> Self: ...
    def getEpochs(self) -> int: ...
    def setEpochs(self, value: int | None) -> Self: ...
    def getBatchSize(self) -> int: ...
    def setBatchSize(self, value: int | None) -> Self: ...
    def getLearningRate(self) -> float: ...
    def setLearningRate(self, value: float | None) -> Self: ...
    def getLearningRateFactors(self) -> dict[str, float]: ...
    def setLearningRateFactors(self, value: Mapping[str, float] | None) -> Self: ...
    def getValidationFraction(self) -> float: ...
    def setValidationFraction(self, value: float | None) -> Self: ...
    def getEarlyStoppingPatience(self) -> int: ...
    def setEarlyStoppingPatience(self, value: int | None) -> Self: ...
    def getEarlyStoppingMetric(self) -> str: ...
    def setEarlyStoppingMetric(self, value: str | None) -> Self: ...
    def getOptimizer(self) -> Any: ...
    def setOptimizer(self, value: Any) -> Self: ...
    def getLrScheduler(self) -> Any: ...
    def setLrScheduler(self, value: str | Callable[..., Any] | None) -> Self: ...
    def getWarmup(self) -> int | float: ...
    def setWarmup(self, value: float | None) -> Self: ...
    def getMaxGradNorm(self) -> float: ...
    def setMaxGradNorm(self, value: float | None) -> Self: ...
    def getOptimizerParams(self) -> dict[str, Any]: ...
    def setOptimizerParams(self, value: Mapping[str, Any] | None) -> Self: ...
    def getAccumulationSteps(self) -> int: ...
    def setAccumulationSteps(self, value: int | None) -> Self: ...
    def getMetrics(self) -> list[Any]: ...
    def setMetrics(self, value: Sequence[Any] | None) -> Self: ...
    def getGreaterIsBetter(self) -> bool: ...
    def setGreaterIsBetter(self, value: bool | None) -> Self: ...
    def getValidationIndicatorCol(self) -> str: ...
    def setValidationIndicatorCol(self, value: str | None) -> Self: ...
    def getWeightCol(self) -> str: ...
    def setWeightCol(self, value: str | None) -> Self: ...
    def getClassWeight(self) -> str | dict[Any, float]: ...
    def setClassWeight(self, value: Literal['balanced'] | Mapping[Any, float] | None) -> Self: ...
    def getStepsPerEpoch(self) -> int: ...
    def setStepsPerEpoch(self, value: int | None) -> Self: ...
    def getAugment(self) -> Callable[..., Any]: ...
    def setAugment(self, value: Callable[..., Any] | None) -> Self: ...
    def getShuffle(self) -> bool: ...
    def setShuffle(self, value: bool | None) -> Self: ...
    def getSeed(self) -> int: ...
    def setSeed(self, value: int | None) -> Self: ...
    def getCallbacks(self) -> list[Any]: ...
    def setCallbacks(self, value: Sequence[Any] | None) -> Self: ...
    def getStrategy(self) -> str: ...
    def setStrategy(self, value: Literal['ddp', 'zero1', 'fsdp', 'pipeline'] | None) -> Self: ...
    def getActivationCheckpointing(self) -> bool: ...
    def setActivationCheckpointing(self, value: bool | None) -> Self: ...

class HuggingFaceModel(HasParams):
    def __init__(
        self,
        *,
        model: str | PathLike[str] | None = None,
        revision: str | None = None,
        trustRemoteCode: bool | None = False,
        featuresCol: str | None = 'features',
        promptTemplate: str | None = None,
        predictionCol: str | None = 'prediction',
        handleInvalid: Literal['error', 'skip', 'keep'] | None = 'error',
        errorCol: str | None = None,
        inferenceBatchSize: int | None = None,
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16'] | None = 'auto',
        featuresCols: Sequence[str | Sequence[str]] | None = None,
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        predictedLabelCol: str | None = 'predictedLabel',
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        task: Literal['feature-extraction', 'image-feature-extraction', 'text-classification', 'image-classification', 'zero-shot-classification', 'token-classification', 'automatic-speech-recognition'] | None = None,
        candidateLabels: Sequence[str] | None = None,
        hypothesisTemplate: str | None = 'This example is {}.',
        labelCol: str | None = 'label',
    ) -> None: ...
    def setParams(
        self,
        *,
        model: str | PathLike[str] | None = ...,
        revision: str | None = ...,
        trustRemoteCode: bool | None = ...,
        featuresCol: str | None = ...,
        promptTemplate: str | None = ...,
        predictionCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep'] | None = ...,
        errorCol: str | None = ...,
        inferenceBatchSize: int | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16'] | None = ...,
        featuresCols: Sequence[str | Sequence[str]] | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        predictedLabelCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        task: Literal['feature-extraction', 'image-feature-extraction', 'text-classification', 'image-classification', 'zero-shot-classification', 'token-classification', 'automatic-speech-recognition'] | None = ...,
        candidateLabels: Sequence[str] | None = ...,
        hypothesisTemplate: str | None = ...,
        labelCol: str | None = ...,
    ) -> Self: ...
    def getTask(self) -> str: ...
    def setTask(self, value: Literal['feature-extraction', 'image-feature-extraction', 'text-classification', 'image-classification', 'zero-shot-classification', 'token-classification', 'automatic-speech-recognition'] | None) -> Self: ...
    def getCandidateLabels(self) -> list[str]: ...
    def setCandidateLabels(self, value: Sequence[str] | None) -> Self: ...
    def getHypothesisTemplate(self) -> str: ...
    def setHypothesisTemplate(self, value: str | None) -> Self: ...
    def getLabelCol(self) -> str: ...
    def setLabelCol(self, value: str | None) -> Self: ...

class ClickParams:
    def getUserCol(self) -> str: ...
    def setUserCol(self, value: str | None) -> Self: ...
    def getItemCol(self) -> str: ...
    def setItemCol(self, value: str | None) -> Self: ...
    def getTimeCol(self) -> str: ...
    def setTimeCol(self, value: str | None) -> Self: ...
    def getRatingCol(self) -> str: ...
    def setRatingCol(self, value: str | None) -> Self: ...
    def getExcludeSeen(self) -> bool: ...
    def setExcludeSeen(self, value: bool | None) -> Self: ...
    def getColdStartStrategy(self) -> str: ...
    def setColdStartStrategy(self, value: Literal['nan', 'drop'] | None) -> Self: ...
    def getPredictionCol(self) -> str: ...
    def setPredictionCol(self, value: str | None) -> Self: ...
    def getDevice(self) -> str: ...
    def setDevice(self, value: Literal['auto', 'cpu', 'cuda'] | None) -> Self: ...

class Recommender(HasParams):
    def __init__(
        self,
        *,
        userCol: str | None = 'user',
        itemCol: str | None = 'item',
        timeCol: str | None = None,
        ratingCol: str | None = None,
        excludeSeen: bool | None = True,
        coldStartStrategy: Literal['nan', 'drop'] | None = 'nan',
        predictionCol: str | None = 'prediction',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        checkpointPath: str | PathLike[str] | None = None,
        forceResume: bool | None = False,
        maxRestarts: int | None = 2,
        timeout: float | None = 600,
        numWorkers: int | None = 1,
        coresPerWorker: int | None = None,
        networkInterface: str | None = None,
        storePath: str | PathLike[str] | None = None,
        storageOptions: Mapping[str, Any] | None = {},
        dataBackend: Literal['arrow', 'petastorm'] | None = 'arrow',
        memoryLimit: int | str | None = None,
        logToMlflow: bool | None = True,
        verbose: int | None = 1,
        rank: int | None = 64,
        regParam: float | None = 0.1,
        epochs: int | None = None,
        batchSize: int | None = None,
        learningRate: float | None = 0.008,
        handleInvalid: Literal['error', 'skip'] | None = 'error',
        seed: int | None = 0,
    ) -> None: ...
    def setParams(
        self,
        *,
        userCol: str | None = ...,
        itemCol: str | None = ...,
        timeCol: str | None = ...,
        ratingCol: str | None = ...,
        excludeSeen: bool | None = ...,
        coldStartStrategy: Literal['nan', 'drop'] | None = ...,
        predictionCol: str | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        checkpointPath: str | PathLike[str] | None = ...,
        forceResume: bool | None = ...,
        maxRestarts: int | None = ...,
        timeout: float | None = ...,
        numWorkers: int | None = ...,
        coresPerWorker: int | None = ...,
        networkInterface: str | None = ...,
        storePath: str | PathLike[str] | None = ...,
        storageOptions: Mapping[str, Any] | None = ...,
        dataBackend: Literal['arrow', 'petastorm'] | None = ...,
        memoryLimit: int | str | None = ...,
        logToMlflow: bool | None = ...,
        verbose: int | None = ...,
        rank: int | None = ...,
        regParam: float | None = ...,
        epochs: int | None = ...,
        batchSize: int | None = ...,
        learningRate: float | None = ...,
        handleInvalid: Literal['error', 'skip'] | None = ...,
        seed: int | None = ...,
    ) -> Self: ...
    def getRank(self) -> int: ...
    def setRank(self, value: int | None) -> Self: ...
    def getRegParam(self) -> float: ...
    def setRegParam(self, value: float | None) -> Self: ...
    def getEpochs(self) -> int: ...
    def setEpochs(self, value: int | None) -> Self: ...
    def getBatchSize(self) -> int: ...
    def setBatchSize(self, value: int | None) -> Self: ...
    def getLearningRate(self) -> float: ...
    def setLearningRate(self, value: float | None) -> Self: ...
    def getHandleInvalid(self) -> str: ...
    def setHandleInvalid(self, value: Literal['error', 'skip'] | None) -> Self: ...
    def getSeed(self) -> int: ...
    def setSeed(self, value: int | None) -> Self: ...

class RecommenderModel(HasParams):
    def __init__(
        self,
        *,
        userCol: str | None = 'user',
        itemCol: str | None = 'item',
        timeCol: str | None = None,
        ratingCol: str | None = None,
        excludeSeen: bool | None = True,
        coldStartStrategy: Literal['nan', 'drop'] | None = 'nan',
        predictionCol: str | None = 'prediction',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
    ) -> None: ...
    def setParams(
        self,
        *,
        userCol: str | None = ...,
        itemCol: str | None = ...,
        timeCol: str | None = ...,
        ratingCol: str | None = ...,
        excludeSeen: bool | None = ...,
        coldStartStrategy: Literal['nan', 'drop'] | None = ...,
        predictionCol: str | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
    ) -> Self: ...

class QuantileParams:
    def getQuantileProbabilities(self) -> list[float]: ...
    def setQuantileProbabilities(self, value: Sequence[float] | None) -> Self: ...
    def getQuantilesCol(self) -> str: ...
    def setQuantilesCol(self, value: str | None) -> Self: ...

class SeriesParams:
    def getIdCols(self) -> list[str]: ...
    def setIdCols(self, value: Sequence[str] | None) -> Self: ...
    def getTimeCol(self) -> str: ...
    def setTimeCol(self, value: str | None) -> Self: ...
    def getLabelCol(self) -> str: ...
    def setLabelCol(self, value: str | None) -> Self: ...
    def getHorizon(self) -> int: ...
    def setHorizon(self, value: int | None) -> Self: ...
    def getFeaturesCols(self) -> list[str]: ...
    def setFeaturesCols(self, value: Sequence[str] | None) -> Self: ...
    def getMissingAs(self) -> float: ...
    def setMissingAs(self, value: float | None) -> Self: ...
    def getPredictionCol(self) -> str: ...
    def setPredictionCol(self, value: str | None) -> Self: ...
    def getDevice(self) -> str: ...
    def setDevice(self, value: Literal['auto', 'cpu', 'cuda'] | None) -> Self: ...

class SeriesForecaster(HasParams):
    def __init__(
        self,
        *,
        quantileProbabilities: Sequence[float] | None = [0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99],
        quantilesCol: str | None = None,
        idCols: Sequence[str] | None = [],
        timeCol: str | None = 'time',
        labelCol: str | None = 'label',
        horizon: int | None = None,
        featuresCols: Sequence[str] | None = [],
        missingAs: float | None = None,
        predictionCol: str | None = 'prediction',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        checkpointPath: str | PathLike[str] | None = None,
        forceResume: bool | None = False,
        maxRestarts: int | None = 2,
        timeout: float | None = 600,
        numWorkers: int | None = 1,
        coresPerWorker: int | None = None,
        networkInterface: str | None = None,
        storePath: str | PathLike[str] | None = None,
        storageOptions: Mapping[str, Any] | None = {},
        dataBackend: Literal['arrow', 'petastorm'] | None = 'arrow',
        memoryLimit: int | str | None = None,
        logToMlflow: bool | None = True,
        verbose: int | None = 1,
        frequency: str | int | None = None,
        lookBack: int | None = None,
        epochs: int | None = 10,
        stepsPerEpoch: int | None = None,
        batchSize: int | None = 256,
        learningRate: float | None = 0.003,
        seed: int | None = 0,
    ) -> None: ...
    def setParams(
        self,
        *,
        quantileProbabilities: Sequence[float] | None = ...,
        quantilesCol: str | None = ...,
        idCols: Sequence[str] | None = ...,
        timeCol: str | None = ...,
        labelCol: str | None = ...,
        horizon: int | None = ...,
        featuresCols: Sequence[str] | None = ...,
        missingAs: float | None = ...,
        predictionCol: str | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        checkpointPath: str | PathLike[str] | None = ...,
        forceResume: bool | None = ...,
        maxRestarts: int | None = ...,
        timeout: float | None = ...,
        numWorkers: int | None = ...,
        coresPerWorker: int | None = ...,
        networkInterface: str | None = ...,
        storePath: str | PathLike[str] | None = ...,
        storageOptions: Mapping[str, Any] | None = ...,
        dataBackend: Literal['arrow', 'petastorm'] | None = ...,
        memoryLimit: int | str | None = ...,
        logToMlflow: bool | None = ...,
        verbose: int | None = ...,
        frequency: str | int | None = ...,
        lookBack: int | None = ...,
        epochs: int | None = ...,
        stepsPerEpoch: int | None = ...,
        batchSize: int | None = ...,
        learningRate: float | None = ...,
        seed: int | None = ...,
    ) -> Self: ...
    def getFrequency(self) -> str | int: ...
    def setFrequency(self, value: str | int | None) -> Self: ...
    def getLookBack(self) -> int: ...
    def setLookBack(self, value: int | None) -> Self: ...
    def getEpochs(self) -> int: ...
    def setEpochs(self, value: int | None) -> Self: ...
    def getStepsPerEpoch(self) -> int: ...
    def setStepsPerEpoch(self, value: int | None) -> Self: ...
    def getBatchSize(self) -> int: ...
    def setBatchSize(self, value: int | None) -> Self: ...
    def getLearningRate(self) -> float: ...
    def setLearningRate(self, value: float | None) -> Self: ...
    def getSeed(self) -> int: ...
    def setSeed(self, value: int | None) -> Self: ...

class SeriesForecasterModel(HasParams):
    def __init__(
        self,
        *,
        quantileProbabilities: Sequence[float] | None = [0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99],
        quantilesCol: str | None = None,
        idCols: Sequence[str] | None = [],
        timeCol: str | None = 'time',
        labelCol: str | None = 'label',
        horizon: int | None = None,
        featuresCols: Sequence[str] | None = [],
        missingAs: float | None = None,
        predictionCol: str | None = 'prediction',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
    ) -> None: ...
    def setParams(
        self,
        *,
        quantileProbabilities: Sequence[float] | None = ...,
        quantilesCol: str | None = ...,
        idCols: Sequence[str] | None = ...,
        timeCol: str | None = ...,
        labelCol: str | None = ...,
        horizon: int | None = ...,
        featuresCols: Sequence[str] | None = ...,
        missingAs: float | None = ...,
        predictionCol: str | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
    ) -> Self: ...

class PredictedLabelParams:
    def getPredictedLabelCol(self) -> str: ...
    def setPredictedLabelCol(self, value: str | None) -> Self: ...

class TableLabelParams:
    def getLabelCol(self) -> str: ...
    def setLabelCol(self, value: str | None) -> Self: ...
    def getContributionsCol(self) -> str: ...
    def setContributionsCol(self, value: str | None) -> Self: ...

class TabularParams:
    def getFeaturesCols(self) -> list[str]: ...
    def setFeaturesCols(self, value: Sequence[str] | None) -> Self: ...
    def getExcludeCols(self) -> list[str]: ...
    def setExcludeCols(self, value: Sequence[str] | None) -> Self: ...
    def getCategoricalCols(self) -> list[str]: ...
    def setCategoricalCols(self, value: Sequence[str] | None) -> Self: ...
    def getTextCols(self) -> list[str]: ...
    def setTextCols(self, value: Sequence[str] | None) -> Self: ...
    def getModelParams(self) -> dict[str, Any]: ...
    def setModelParams(self, value: Mapping[str, Any] | None) -> Self: ...
    def getEpochs(self) -> int: ...
    def setEpochs(self, value: int | None) -> Self: ...
    def getBatchSize(self) -> int: ...
    def setBatchSize(self, value: int | None) -> Self: ...
    def getLearningRate(self) -> float: ...
    def setLearningRate(self, value: float | None) -> Self: ...
    def getValidationFraction(self) -> float: ...
    def setValidationFraction(self, value: float | None) -> Self: ...
    def getEarlyStoppingPatience(self) -> int: ...
    def setEarlyStoppingPatience(self, value: int | None) -> Self: ...
    def getHandleInvalid(self) -> str: ...
    def setHandleInvalid(self, value: Literal['error', 'skip', 'keep'] | None) -> Self: ...
    def getWeightCol(self) -> str: ...
    def setWeightCol(self, value: str | None) -> Self: ...
    def getValidationIndicatorCol(self) -> str: ...
    def setValidationIndicatorCol(self, value: str | None) -> Self: ...
    def getMetrics(self) -> list[Any]: ...
    def setMetrics(self, value: Sequence[Any] | None) -> Self: ...
    def getSeed(self) -> int: ...
    def setSeed(self, value: int | None) -> Self: ...
    def getDevice(self) -> str: ...
    def setDevice(self, value: Literal['auto', 'cpu', 'cuda'] | None) -> Self: ...
    def getPredictionCol(self) -> str: ...
    def setPredictionCol(self, value: str | None) -> Self: ...
    def getErrorCol(self) -> str: ...
    def setErrorCol(self, value: str | None) -> Self: ...

class TabularClassifier(HasParams):
    def __init__(
        self,
        *,
        predictedLabelCol: str | None = 'predictedLabel',
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = None,
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        checkpointPath: str | PathLike[str] | None = None,
        forceResume: bool | None = False,
        maxRestarts: int | None = 2,
        timeout: float | None = 600,
        labelCol: str | None = 'label',
        contributionsCol: str | None = None,
        featuresCols: Sequence[str] | None = None,
        excludeCols: Sequence[str] | None = [],
        categoricalCols: Sequence[str] | None = [],
        textCols: Sequence[str] | None = None,
        modelParams: Mapping[str, Any] | None = {},
        epochs: int | None = None,
        batchSize: int | None = None,
        learningRate: float | None = 0.015,
        validationFraction: float | None = None,
        earlyStoppingPatience: int | None = 12,
        handleInvalid: Literal['error', 'skip', 'keep'] | None = 'error',
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        metrics: Sequence[Any] | None = [],
        seed: int | None = 0,
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        predictionCol: str | None = 'prediction',
        errorCol: str | None = None,
        numWorkers: int | None = 1,
        coresPerWorker: int | None = None,
        networkInterface: str | None = None,
        storePath: str | PathLike[str] | None = None,
        storageOptions: Mapping[str, Any] | None = {},
        dataBackend: Literal['arrow', 'petastorm'] | None = 'arrow',
        memoryLimit: int | str | None = None,
        logToMlflow: bool | None = True,
        verbose: int | None = 1,
    ) -> None: ...
    def setParams(
        self,
        *,
        predictedLabelCol: str | None = ...,
        classWeight: Literal['balanced'] | Mapping[Any, float] | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        checkpointPath: str | PathLike[str] | None = ...,
        forceResume: bool | None = ...,
        maxRestarts: int | None = ...,
        timeout: float | None = ...,
        labelCol: str | None = ...,
        contributionsCol: str | None = ...,
        featuresCols: Sequence[str] | None = ...,
        excludeCols: Sequence[str] | None = ...,
        categoricalCols: Sequence[str] | None = ...,
        textCols: Sequence[str] | None = ...,
        modelParams: Mapping[str, Any] | None = ...,
        epochs: int | None = ...,
        batchSize: int | None = ...,
        learningRate: float | None = ...,
        validationFraction: float | None = ...,
        earlyStoppingPatience: int | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep'] | None = ...,
        weightCol: str | None = ...,
        validationIndicatorCol: str | None = ...,
        metrics: Sequence[Any] | None = ...,
        seed: int | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        predictionCol: str | None = ...,
        errorCol: str | None = ...,
        numWorkers: int | None = ...,
        coresPerWorker: int | None = ...,
        networkInterface: str | None = ...,
        storePath: str | PathLike[str] | None = ...,
        storageOptions: Mapping[str, Any] | None = ...,
        dataBackend: Literal['arrow', 'petastorm'] | None = ...,
        memoryLimit: int | str | None = ...,
        logToMlflow: bool | None = ...,
        verbose: int | None = ...,
    ) -> Self: ...
    def getClassWeight(self) -> str | dict[Any, float]: ...
    def setClassWeight(self, value: Literal['balanced'] | Mapping[Any, float] | None) -> Self: ...
    def getProbabilityCol(self) -> str: ...
    def setProbabilityCol(self, value: str | None) -> Self: ...
    def getRawPredictionCol(self) -> str: ...
    def setRawPredictionCol(self, value: str | None) -> Self: ...
    def getThreshold(self) -> float: ...
    def setThreshold(self, value: float | None) -> Self: ...
    def getThresholds(self) -> list[float]: ...
    def setThresholds(self, value: Sequence[float] | None) -> Self: ...
    def getLabelIndexCol(self) -> str: ...
    def setLabelIndexCol(self, value: str | None) -> Self: ...

class TabularClassifierModelKeywords(TypedDict, total=False):
    labelCol: str | None
    contributionsCol: str | None
    outputLayer: str | None
    task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None
    device: Literal['auto', 'cpu', 'cuda'] | None
    precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None
    inferenceBatchSize: int | None
    predictStep: Callable[..., Any] | None
    outputSchema: str | None
    predictionCol: str | None
    probabilityCol: str | None
    rawPredictionCol: str | None
    predictedLabelCol: str | None
    threshold: float | None
    thresholds: Sequence[float] | None
    labelIndexCol: str | None
    handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None
    errorCol: str | None
    featuresCol: str | None
    featuresCols: Sequence[str | Sequence[str]] | None
    inputShapes: Sequence[Sequence[int] | None] | None
    inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None
    preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None

class TabularClassifierModel(HasParams):
    def __init__(
        self,
        *,
        model: Any = None,
        labelCol: str | None = 'label',
        contributionsCol: str | None = None,
        outputLayer: str | None = None,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = 'raw',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = 'fp32',
        inferenceBatchSize: int | None = None,
        predictStep: Callable[..., Any] | None = None,
        outputSchema: str | None = None,
        predictionCol: str | None = 'prediction',
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        predictedLabelCol: str | None = 'predictedLabel',
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = 'error',
        errorCol: str | None = None,
        featuresCol: str | None = 'features',
        featuresCols: Sequence[str | Sequence[str]] | None = None,
        inputShapes: Sequence[Sequence[int] | None] | None = None,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = None,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    ) -> None: ...
    def setParams(
        self,
        *,
        labelCol: str | None = ...,
        contributionsCol: str | None = ...,
        outputLayer: str | None = ...,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = ...,
        inferenceBatchSize: int | None = ...,
        predictStep: Callable[..., Any] | None = ...,
        outputSchema: str | None = ...,
        predictionCol: str | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        predictedLabelCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = ...,
        errorCol: str | None = ...,
        featuresCol: str | None = ...,
        featuresCols: Sequence[str | Sequence[str]] | None = ...,
        inputShapes: Sequence[Sequence[int] | None] | None = ...,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = ...,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = ...,
    ) -> Self: ...

class TabularRegressor(HasParams):
    def __init__(
        self,
        *,
        quantileProbabilities: Sequence[float] | None = [0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99],
        quantilesCol: str | None = None,
        checkpointPath: str | PathLike[str] | None = None,
        forceResume: bool | None = False,
        maxRestarts: int | None = 2,
        timeout: float | None = 600,
        labelCol: str | None = 'label',
        contributionsCol: str | None = None,
        featuresCols: Sequence[str] | None = None,
        excludeCols: Sequence[str] | None = [],
        categoricalCols: Sequence[str] | None = [],
        textCols: Sequence[str] | None = None,
        modelParams: Mapping[str, Any] | None = {},
        epochs: int | None = None,
        batchSize: int | None = None,
        learningRate: float | None = 0.015,
        validationFraction: float | None = None,
        earlyStoppingPatience: int | None = 12,
        handleInvalid: Literal['error', 'skip', 'keep'] | None = 'error',
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        metrics: Sequence[Any] | None = [],
        seed: int | None = 0,
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        predictionCol: str | None = 'prediction',
        errorCol: str | None = None,
        numWorkers: int | None = 1,
        coresPerWorker: int | None = None,
        networkInterface: str | None = None,
        storePath: str | PathLike[str] | None = None,
        storageOptions: Mapping[str, Any] | None = {},
        dataBackend: Literal['arrow', 'petastorm'] | None = 'arrow',
        memoryLimit: int | str | None = None,
        logToMlflow: bool | None = True,
        verbose: int | None = 1,
    ) -> None: ...
    def setParams(
        self,
        *,
        quantileProbabilities: Sequence[float] | None = ...,
        quantilesCol: str | None = ...,
        checkpointPath: str | PathLike[str] | None = ...,
        forceResume: bool | None = ...,
        maxRestarts: int | None = ...,
        timeout: float | None = ...,
        labelCol: str | None = ...,
        contributionsCol: str | None = ...,
        featuresCols: Sequence[str] | None = ...,
        excludeCols: Sequence[str] | None = ...,
        categoricalCols: Sequence[str] | None = ...,
        textCols: Sequence[str] | None = ...,
        modelParams: Mapping[str, Any] | None = ...,
        epochs: int | None = ...,
        batchSize: int | None = ...,
        learningRate: float | None = ...,
        validationFraction: float | None = ...,
        earlyStoppingPatience: int | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep'] | None = ...,
        weightCol: str | None = ...,
        validationIndicatorCol: str | None = ...,
        metrics: Sequence[Any] | None = ...,
        seed: int | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        predictionCol: str | None = ...,
        errorCol: str | None = ...,
        numWorkers: int | None = ...,
        coresPerWorker: int | None = ...,
        networkInterface: str | None = ...,
        storePath: str | PathLike[str] | None = ...,
        storageOptions: Mapping[str, Any] | None = ...,
        dataBackend: Literal['arrow', 'petastorm'] | None = ...,
        memoryLimit: int | str | None = ...,
        logToMlflow: bool | None = ...,
        verbose: int | None = ...,
    ) -> Self: ...

class TabularRegressorModelKeywords(TypedDict, total=False):
    labelCol: str | None
    contributionsCol: str | None
    outputLayer: str | None
    task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None
    device: Literal['auto', 'cpu', 'cuda'] | None
    precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None
    inferenceBatchSize: int | None
    predictStep: Callable[..., Any] | None
    outputSchema: str | None
    predictionCol: str | None
    probabilityCol: str | None
    rawPredictionCol: str | None
    predictedLabelCol: str | None
    threshold: float | None
    thresholds: Sequence[float] | None
    labelIndexCol: str | None
    handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None
    errorCol: str | None
    featuresCol: str | None
    featuresCols: Sequence[str | Sequence[str]] | None
    inputShapes: Sequence[Sequence[int] | None] | None
    inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None
    preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None
    quantileProbabilities: Sequence[float] | None
    quantilesCol: str | None

class TabularRegressorModel(HasParams):
    def __init__(
        self,
        *,
        model: Any = None,
        labelCol: str | None = 'label',
        contributionsCol: str | None = None,
        outputLayer: str | None = None,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = 'raw',
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = 'fp32',
        inferenceBatchSize: int | None = None,
        predictStep: Callable[..., Any] | None = None,
        outputSchema: str | None = None,
        predictionCol: str | None = 'prediction',
        probabilityCol: str | None = 'probability',
        rawPredictionCol: str | None = 'rawPrediction',
        predictedLabelCol: str | None = None,
        threshold: float | None = 0.5,
        thresholds: Sequence[float] | None = None,
        labelIndexCol: str | None = None,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = 'error',
        errorCol: str | None = None,
        featuresCol: str | None = 'features',
        featuresCols: Sequence[str | Sequence[str]] | None = None,
        inputShapes: Sequence[Sequence[int] | None] | None = None,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = None,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        quantileProbabilities: Sequence[float] | None = [0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99],
        quantilesCol: str | None = None,
    ) -> None: ...
    def setParams(
        self,
        *,
        labelCol: str | None = ...,
        contributionsCol: str | None = ...,
        outputLayer: str | None = ...,
        task: Literal['auto', 'classification', 'multilabel', 'regression', 'raw'] | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16', 'int8'] | None = ...,
        inferenceBatchSize: int | None = ...,
        predictStep: Callable[..., Any] | None = ...,
        outputSchema: str | None = ...,
        predictionCol: str | None = ...,
        probabilityCol: str | None = ...,
        rawPredictionCol: str | None = ...,
        predictedLabelCol: str | None = ...,
        threshold: float | None = ...,
        thresholds: Sequence[float] | None = ...,
        labelIndexCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep', 'pass'] | None = ...,
        errorCol: str | None = ...,
        featuresCol: str | None = ...,
        featuresCols: Sequence[str | Sequence[str]] | None = ...,
        inputShapes: Sequence[Sequence[int] | None] | None = ...,
        inputTypes: Sequence[Literal['float16', 'bfloat16', 'float32', 'float64', 'bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'string'] | None] | None = ...,
        preprocess: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = ...,
        quantileProbabilities: Sequence[float] | None = ...,
        quantilesCol: str | None = ...,
    ) -> Self: ...

class TextGeneratorKeywords(TypedDict, total=False):
    model: str | PathLike[str] | None
    revision: str | None
    trustRemoteCode: bool | None
    featuresCol: str | None
    promptTemplate: str | None
    predictionCol: str | None
    handleInvalid: Literal['error', 'skip', 'keep'] | None
    errorCol: str | None
    inferenceBatchSize: int | None
    device: Literal['auto', 'cpu', 'cuda'] | None
    precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16'] | None
    systemPrompt: str | None
    chat: Literal['auto'] | bool | None
    outputSchema: str | None
    choices: Sequence[str] | None
    finishReasonCol: str | None
    maxNewTokens: int | None
    generateParams: Any
    seed: int | None

class TextGenerator(HasParams):
    def __init__(
        self,
        *,
        tokenizer: Any = None,
        model: str | PathLike[str] | None = None,
        revision: str | None = None,
        trustRemoteCode: bool | None = False,
        featuresCol: str | None = 'features',
        promptTemplate: str | None = None,
        predictionCol: str | None = 'prediction',
        handleInvalid: Literal['error', 'skip', 'keep'] | None = 'error',
        errorCol: str | None = None,
        inferenceBatchSize: int | None = None,
        device: Literal['auto', 'cpu', 'cuda'] | None = 'auto',
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16'] | None = 'auto',
        systemPrompt: str | None = None,
        chat: Literal['auto'] | bool | None = 'auto',
        outputSchema: str | None = None,
        choices: Sequence[str] | None = None,
        finishReasonCol: str | None = None,
        maxNewTokens: int | None = 64,
        generateParams: Any = {},
        seed: int | None = 0,
    ) -> None: ...
    def setParams(
        self,
        *,
        model: str | PathLike[str] | None = ...,
        revision: str | None = ...,
        trustRemoteCode: bool | None = ...,
        featuresCol: str | None = ...,
        promptTemplate: str | None = ...,
        predictionCol: str | None = ...,
        handleInvalid: Literal['error', 'skip', 'keep'] | None = ...,
        errorCol: str | None = ...,
        inferenceBatchSize: int | None = ...,
        device: Literal['auto', 'cpu', 'cuda'] | None = ...,
        precision: Literal['auto', 'fp32', 'tf32', 'bf16', 'fp16'] | None = ...,
        systemPrompt: str | None = ...,
        chat: Literal['auto'] | bool | None = ...,
        outputSchema: str | None = ...,
        choices: Sequence[str] | None = ...,
        finishReasonCol: str | None = ...,
        maxNewTokens: int | None = ...,
        generateParams: Any = ...,
        seed: int | None = ...,
    ) -> Self: ...
    def getInferenceBatchSize(self) -> int: ...
    def setInferenceBatchSize(self, value: int | None) -> Self: ...
    def getSeed(self) -> int: ...
    def setSeed(self, value: int | None) -> Self: ...

class HorovodEstimatorParams:
    def getNumProc(self) -> int: ...
    def setNumProc(self, value: int | None) -> Self: ...
    def getBackend(self) -> Any: ...
    def setBackend(self, value: SparkBackend | None) -> Self: ...
    def getStore(self) -> Any: ...
    def setStore(self, value: Store | None) -> Self: ...
    def getModel(self) -> Any: ...
    def setModel(self, value: Any) -> Self: ...
    def getOptimizer(self) -> Any: ...
    def setOptimizer(self, value: Any) -> Self: ...
    def getLoss(self) -> Any: ...
    def setLoss(self, value: Any) -> Self: ...
    def getLossWeights(self) -> list[float]: ...
    def setLossWeights(self, value: Sequence[float] | None) -> Self: ...
    def getMetrics(self) -> Any: ...
    def setMetrics(self, value: Any) -> Self: ...
    def getCallbacks(self) -> Any: ...
    def setCallbacks(self, value: Any) -> Self: ...
    def getFeatureCols(self) -> list[str]: ...
    def setFeatureCols(self, value: Sequence[str] | None) -> Self: ...
    def getLabelCols(self) -> list[str]: ...
    def setLabelCols(self, value: Sequence[str] | None) -> Self: ...
    def getLabelShapes(self) -> list[list[int]]: ...
    def setLabelShapes(self, value: Sequence[Sequence[int]] | None) -> Self: ...
    def getSampleWeightCol(self) -> str: ...
    def setSampleWeightCol(self, value: str | None) -> Self: ...
    def getValidation(self) -> str | float: ...
    def setValidation(self, value: str | float | None) -> Self: ...
    def getBatchSize(self) -> int: ...
    def setBatchSize(self, value: int | None) -> Self: ...
    def getEpochs(self) -> int: ...
    def setEpochs(self, value: int | None) -> Self: ...
    def getBackwardPassesPerStep(self) -> int: ...
    def setBackwardPassesPerStep(self, value: int | None) -> Self: ...
    def getShuffle(self) -> bool: ...
    def setShuffle(self, value: bool | None) -> Self: ...
    def getRandomSeed(self) -> int: ...
    def setRandomSeed(self, value: int | None) -> Self: ...
    def getRunId(self) -> str: ...
    def setRunId(self, value: str | None) -> Self: ...
    def getUseGpu(self) -> bool: ...
    def setUseGpu(self, value: bool | None) -> Self: ...
    def getVerbose(self) -> int: ...
    def setVerbose(self, value: int | None) -> Self: ...
    def getValBatchSize(self) -> Any: ...
    def setValBatchSize(self, value: Any) -> Self: ...
    def getShufflingBufferSize(self) -> Any: ...
    def setShufflingBufferSize(self, value: Any) -> Self: ...
    def getPartitionsPerProcess(self) -> Any: ...
    def setPartitionsPerProcess(self, value: Any) -> Self: ...
    def getTrainReaderNumWorker(self) -> Any: ...
    def setTrainReaderNumWorker(self, value: Any) -> Self: ...
    def getValReaderNumWorker(self) -> Any: ...
    def setValReaderNumWorker(self, value: Any) -> Self: ...
    def getReaderPoolType(self) -> Any: ...
    def setReaderPoolType(self, value: Any) -> Self: ...
    def getInMemoryCacheAll(self) -> Any: ...
    def setInMemoryCacheAll(self, value: Any) -> Self: ...
    def getCompressSparseCols(self) -> Any: ...
    def setCompressSparseCols(self, value: Any) -> Self: ...
    def getDataModule(self) -> Any: ...
    def setDataModule(self, value: Any) -> Self: ...
    def getContinuousCols(self) -> Any: ...
    def setContinuousCols(self, value: Any) -> Self: ...
    def getCategoricalCols(self) -> Any: ...
    def setCategoricalCols(self, value: Any) -> Self: ...
    def getGradientCompression(self) -> Any: ...
    def setGradientCompression(self, value: Any) -> Self: ...
    def getMpStartMethod(self) -> Any: ...
    def setMpStartMethod(self, value: Any) -> Self: ...
    def getTrainStepsPerEpoch(self) -> int: ...
    def setTrainStepsPerEpoch(self, value: int | None) -> Self: ...
    def getValidationStepsPerEpoch(self) -> int: ...
    def setValidationStepsPerEpoch(self, value: int | None) -> Self: ...
    def getTransformationFn(self) -> Callable[..., Any]: ...
    def setTransformationFn(self, value: Callable[..., Any] | None) -> Self: ...
    def getTransformationEditFields(self) -> list[Any]: ...
    def setTransformationEditFields(self, value: Sequence[Any] | None) -> Self: ...
    def getTransformationRemovedFields(self) -> list[str]: ...
    def setTransformationRemovedFields(self, value: Sequence[str] | None) -> Self: ...

class HorovodKerasEstimator(HasParams):
    def __init__(
        self,
        *,
        custom_objects: Mapping[str, Any] | None = {},
        num_proc: int | None = None,
        backend: SparkBackend | None = None,
        store: Store | None = None,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Sequence[float] | None = None,
        metrics: Any = None,
        callbacks: Any = None,
        feature_cols: Sequence[str] | None = None,
        label_cols: Sequence[str] | None = None,
        label_shapes: Sequence[Sequence[int]] | None = None,
        sample_weight_col: str | None = None,
        validation: str | float | None = None,
        batch_size: int | None = 32,
        epochs: int | None = 1,
        backward_passes_per_step: int | None = 1,
        shuffle: bool | None = True,
        random_seed: int | None = None,
        run_id: str | None = None,
        use_gpu: bool | None = True,
        verbose: int | None = 1,
        val_batch_size: Any = None,
        shuffle_buffer_size: Any = None,
        partitions_per_process: Any = 10,
        train_reader_num_workers: Any = 2,
        val_reader_num_workers: Any = 2,
        reader_pool_type: Any = 'thread',
        inmemory_cache_all: Any = False,
        compress_sparse_cols: Any = False,
        data_module: Any = None,
        continuous_cols: Any = None,
        categorical_cols: Any = None,
        gradient_compression: Any = None,
        mp_start_method: Any = None,
        train_steps_per_epoch: int | None = None,
        validation_steps_per_epoch: int | None = None,
        transformation_fn: Callable[..., Any] | None = None,
        transformation_edit_fields: Sequence[Any] | None = None,
        transformation_removed_fields: Sequence[str] | None = None,
        checkpoint_callback: Any = None,
        backend_env: Any = None,
    ) -> None: ...
    def setParams(
        self,
        *,
        custom_objects: Mapping[str, Any] | None = ...,
        num_proc: int | None = ...,
        backend: SparkBackend | None = ...,
        store: Store | None = ...,
        model: Any = ...,
        optimizer: Any = ...,
        loss: Any = ...,
        loss_weights: Sequence[float] | None = ...,
        metrics: Any = ...,
        callbacks: Any = ...,
        feature_cols: Sequence[str] | None = ...,
        label_cols: Sequence[str] | None = ...,
        label_shapes: Sequence[Sequence[int]] | None = ...,
        sample_weight_col: str | None = ...,
        validation: str | float | None = ...,
        batch_size: int | None = ...,
        epochs: int | None = ...,
        backward_passes_per_step: int | None = ...,
        shuffle: bool | None = ...,
        random_seed: int | None = ...,
        run_id: str | None = ...,
        use_gpu: bool | None = ...,
        verbose: int | None = ...,
        val_batch_size: Any = ...,
        shuffle_buffer_size: Any = ...,
        partitions_per_process: Any = ...,
        train_reader_num_workers: Any = ...,
        val_reader_num_workers: Any = ...,
        reader_pool_type: Any = ...,
        inmemory_cache_all: Any = ...,
        compress_sparse_cols: Any = ...,
        data_module: Any = ...,
        continuous_cols: Any = ...,
        categorical_cols: Any = ...,
        gradient_compression: Any = ...,
        mp_start_method: Any = ...,
        train_steps_per_epoch: int | None = ...,
        validation_steps_per_epoch: int | None = ...,
        transformation_fn: Callable[..., Any] | None = ...,
        transformation_edit_fields: Sequence[Any] | None = ...,
        transformation_removed_fields: Sequence[str] | None = ...,
        checkpoint_callback: Any = ...,
        backend_env: Any = ...,
    ) -> Self: ...
    def getCustomObjects(self) -> dict[str, Any]: ...
    def setCustomObjects(self, value: Mapping[str, Any] | None) -> Self: ...
    def getCheckpointCallback(self) -> Any: ...
    def setCheckpointCallback(self, value: Any) -> Self: ...
    def getBackendEnv(self) -> Any: ...
    def setBackendEnv(self, value: Any) -> Self: ...

class HorovodModelParams:
    def getHistory(self) -> Any: ...
    def setHistory(self, value: Any) -> Self: ...
    def getFeatureColumns(self) -> list[str]: ...
    def setFeatureColumns(self, value: Sequence[str] | None) -> Self: ...
    def getLabelColumns(self) -> list[str]: ...
    def setLabelColumns(self, value: Sequence[str] | None) -> Self: ...
    def getRunId(self) -> str: ...
    def setRunId(self, value: str | None) -> Self: ...
    def setOutputCols(self, value: Sequence[str] | None) -> Self: ...

class HorovodKerasModelKeywords(TypedDict, total=False):
    custom_objects: Mapping[str, Any] | None
    history: Any
    feature_columns: Sequence[str] | None
    label_columns: Sequence[str] | None
    run_id: str | None
    outputCols: Sequence[str] | None

class HorovodKerasModel(HasParams):
    def __init__(
        self,
        *,
        model: Any = None,
        custom_objects: Mapping[str, Any] | None = {},
        history: Any = None,
        feature_columns: Sequence[str] | None = None,
        label_columns: Sequence[str] | None = None,
        run_id: str | None = None,
        outputCols: Sequence[str] | None = None,
    ) -> None: ...
    def getCustomObjects(self) -> dict[str, Any]: ...
    def setCustomObjects(self, value: Mapping[str, Any] | None) -> Self: ...

class HorovodTorchEstimator(HasParams):
    def __init__(
        self,
        *,
        input_shapes: Sequence[Sequence[int]] | None = None,
        loss_constructors: Any = None,
        num_proc: int | None = None,
        backend: SparkBackend | None = None,
        store: Store | None = None,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Sequence[float] | None = None,
        metrics: Any = None,
        callbacks: Any = None,
        feature_cols: Sequence[str] | None = None,
        label_cols: Sequence[str] | None = None,
        label_shapes: Sequence[Sequence[int]] | None = None,
        sample_weight_col: str | None = None,
        validation: str | float | None = None,
        batch_size: int | None = 32,
        epochs: int | None = 1,
        backward_passes_per_step: int | None = 1,
        shuffle: bool | None = True,
        random_seed: int | None = None,
        run_id: str | None = None,
        use_gpu: bool | None = True,
        verbose: int | None = 1,
        val_batch_size: Any = None,
        shuffle_buffer_size: Any = None,
        partitions_per_process: Any = 10,
        train_reader_num_workers: Any = 2,
        val_reader_num_workers: Any = 2,
        reader_pool_type: Any = 'thread',
        inmemory_cache_all: Any = False,
        compress_sparse_cols: Any = False,
        data_module: Any = None,
        continuous_cols: Any = None,
        categorical_cols: Any = None,
        gradient_compression: Any = None,
        mp_start_method: Any = None,
        train_steps_per_epoch: int | None = None,
        validation_steps_per_epoch: int | None = None,
        transformation_fn: Callable[..., Any] | None = None,
        transformation_edit_fields: Sequence[Any] | None = None,
        transformation_removed_fields: Sequence[str] | None = None,
        train_minibatch_fn: Callable[..., Any] | None = None,
    ) -> None: ...
    def setParams(
        self,
        *,
        input_shapes: Sequence[Sequence[int]] | None = ...,
        loss_constructors: Any = ...,
        num_proc: int | None = ...,
        backend: SparkBackend | None = ...,
        store: Store | None = ...,
        model: Any = ...,
        optimizer: Any = ...,
        loss: Any = ...,
        loss_weights: Sequence[float] | None = ...,
        metrics: Any = ...,
        callbacks: Any = ...,
        feature_cols: Sequence[str] | None = ...,
        label_cols: Sequence[str] | None = ...,
        label_shapes: Sequence[Sequence[int]] | None = ...,
        sample_weight_col: str | None = ...,
        validation: str | float | None = ...,
        batch_size: int | None = ...,
        epochs: int | None = ...,
        backward_passes_per_step: int | None = ...,
        shuffle: bool | None = ...,
        random_seed: int | None = ...,
        run_id: str | None = ...,
        use_gpu: bool | None = ...,
        verbose: int | None = ...,
        val_batch_size: Any = ...,
        shuffle_buffer_size: Any = ...,
        partitions_per_process: Any = ...,
        train_reader_num_workers: Any = ...,
        val_reader_num_workers: Any = ...,
        reader_pool_type: Any = ...,
        inmemory_cache_all: Any = ...,
        compress_sparse_cols: Any = ...,
        data_module: Any = ...,
        continuous_cols: Any = ...,
        categorical_cols: Any = ...,
        gradient_compression: Any = ...,
        mp_start_method: Any = ...,
        train_steps_per_epoch: int | None = ...,
        validation_steps_per_epoch: int | None = ...,
        transformation_fn: Callable[..., Any] | None = ...,
        transformation_edit_fields: Sequence[Any] | None = ...,
        transformation_removed_fields: Sequence[str] | None = ...,
        train_minibatch_fn: Callable[..., Any] | None = ...,
    ) -> Self: ...
    def getInputShapes(self) -> list[list[int]]: ...
    def setInputShapes(self, value: Sequence[Sequence[int]] | None) -> Self: ...
    def getLossConstructors(self) -> Any: ...
    def setLossConstructors(self, value: Any) -> Self: ...
    def getTrainMinibatchFn(self) -> Callable[..., Any]: ...
    def setTrainMinibatchFn(self, value: Callable[..., Any] | None) -> Self: ...

class HorovodTorchModelKeywords(TypedDict, total=False):
    input_shapes: Sequence[Sequence[int]] | None
    loss_constructors: Any
    history: Any
    feature_columns: Sequence[str] | None
    label_columns: Sequence[str] | None
    run_id: str | None
    outputCols: Sequence[str] | None
    loss: Any
    optimizer: Any

class HorovodTorchModel(HasParams):
    def __init__(
        self,
        *,
        model: Any = None,
        input_shapes: Sequence[Sequence[int]] | None = None,
        loss_constructors: Any = None,
        history: Any = None,
        feature_columns: Sequence[str] | None = None,
        label_columns: Sequence[str] | None = None,
        run_id: str | None = None,
        outputCols: Sequence[str] | None = None,
        loss: Any = None,
        optimizer: Any = None,
    ) -> None: ...
    def getInputShapes(self) -> list[list[int]]: ...
    def setInputShapes(self, value: Sequence[Sequence[int]] | None) -> Self: ...
    def getLossConstructors(self) -> Any: ...
    def setLossConstructors(self, value: Any) -> Self: ...
    def getLoss(self) -> Any: ...
    def setLoss(self, value: Any) -> Self: ...

class HorovodLightningEstimator(HasParams):
    def __init__(
        self,
        *,
        input_shapes: Sequence[Sequence[int]] | None = None,
        loss_constructors: Any = None,
        num_proc: int | None = None,
        backend: SparkBackend | None = None,
        store: Store | None = None,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Sequence[float] | None = None,
        metrics: Any = None,
        callbacks: Any = None,
        feature_cols: Sequence[str] | None = None,
        label_cols: Sequence[str] | None = None,
        label_shapes: Sequence[Sequence[int]] | None = None,
        sample_weight_col: str | None = None,
        validation: str | float | None = None,
        batch_size: int | None = 32,
        epochs: int | None = 1,
        backward_passes_per_step: int | None = 1,
        shuffle: bool | None = True,
        random_seed: int | None = None,
        run_id: str | None = None,
        use_gpu: bool | None = True,
        verbose: int | None = 1,
        val_batch_size: Any = None,
        shuffle_buffer_size: Any = None,
        partitions_per_process: Any = 10,
        train_reader_num_workers: Any = 2,
        val_reader_num_workers: Any = 2,
        reader_pool_type: Any = 'thread',
        inmemory_cache_all: Any = False,
        compress_sparse_cols: Any = False,
        data_module: Any = None,
        continuous_cols: Any = None,
        categorical_cols: Any = None,
        gradient_compression: Any = None,
        mp_start_method: Any = None,
        train_steps_per_epoch: int | None = None,
        validation_steps_per_epoch: int | None = None,
        transformation_fn: Callable[..., Any] | None = None,
        transformation_edit_fields: Sequence[Any] | None = None,
        transformation_removed_fields: Sequence[str] | None = None,
        train_minibatch_fn: Callable[..., Any] | None = None,
        trainer_args: Mapping[str, Any] | None = None,
        logger: Any = None,
        log_every_n_steps: int | None = 50,
        profiler: Any = None,
        num_gpus: int | None = None,
        terminate_on_nan: Any = False,
        loader_num_epochs: Any = None,
        debug_data_loader: Any = False,
        train_async_data_loader_queue_size: Any = None,
        val_async_data_loader_queue_size: Any = None,
    ) -> None: ...
    def setParams(
        self,
        *,
        input_shapes: Sequence[Sequence[int]] | None = ...,
        loss_constructors: Any = ...,
        num_proc: int | None = ...,
        backend: SparkBackend | None = ...,
        store: Store | None = ...,
        model: Any = ...,
        optimizer: Any = ...,
        loss: Any = ...,
        loss_weights: Sequence[float] | None = ...,
        metrics: Any = ...,
        callbacks: Any = ...,
        feature_cols: Sequence[str] | None = ...,
        label_cols: Sequence[str] | None = ...,
        label_shapes: Sequence[Sequence[int]] | None = ...,
        sample_weight_col: str | None = ...,
        validation: str | float | None = ...,
        batch_size: int | None = ...,
        epochs: int | None = ...,
        backward_passes_per_step: int | None = ...,
        shuffle: bool | None = ...,
        random_seed: int | None = ...,
        run_id: str | None = ...,
        use_gpu: bool | None = ...,
        verbose: int | None = ...,
        val_batch_size: Any = ...,
        shuffle_buffer_size: Any = ...,
        partitions_per_process: Any = ...,
        train_reader_num_workers: Any = ...,
        val_reader_num_workers: Any = ...,
        reader_pool_type: Any = ...,
        inmemory_cache_all: Any = ...,
        compress_sparse_cols: Any = ...,
        data_module: Any = ...,
        continuous_cols: Any = ...,
        categorical_cols: Any = ...,
        gradient_compression: Any = ...,
        mp_start_method: Any = ...,
        train_steps_per_epoch: int | None = ...,
        validation_steps_per_epoch: int | None = ...,
        transformation_fn: Callable[..., Any] | None = ...,
        transformation_edit_fields: Sequence[Any] | None = ...,
        transformation_removed_fields: Sequence[str] | None = ...,
        train_minibatch_fn: Callable[..., Any] | None = ...,
        trainer_args: Mapping[str, Any] | None = ...,
        logger: Any = ...,
        log_every_n_steps: int | None = ...,
        profiler: Any = ...,
        num_gpus: int | None = ...,
        terminate_on_nan: Any = ...,
        loader_num_epochs: Any = ...,
        debug_data_loader: Any = ...,
        train_async_data_loader_queue_size: Any = ...,
        val_async_data_loader_queue_size: Any = ...,
    ) -> Self: ...
    def getTrainerArgs(self) -> dict[str, Any]: ...
    def setTrainerArgs(self, value: Mapping[str, Any] | None) -> Self: ...
    def getLogger(self) -> Any: ...
    def setLogger(self, value: Any) -> Self: ...
    def getLogEveryNSteps(self) -> int: ...
    def setLogEveryNSteps(self, value: int | None) -> Self: ...
    def getProfiler(self) -> Any: ...
    def setProfiler(self, value: Any) -> Self: ...
    def getNumGPUs(self) -> int: ...
    def setNumGPUs(self, value: int | None) -> Self: ...
    def getTerminateOnNan(self) -> Any: ...
    def setTerminateOnNan(self, value: Any) -> Self: ...
    def getLoaderNumEpochs(self) -> Any: ...
    def setLoaderNumEpochs(self, value: Any) -> Self: ...
    def getDebugDataLoader(self) -> Any: ...
    def setDebugDataLoader(self, value: Any) -> Self: ...
    def getTrainAsyncDataLoaderQueueSize(self) -> Any: ...
    def setTrainAsyncDataLoaderQueueSize(self, value: Any) -> Self: ...
    def getValAsyncDataLoaderQueueSize(self) -> Any: ...
    def setValAsyncDataLoaderQueueSize(self, value: Any) -> Self: ...
