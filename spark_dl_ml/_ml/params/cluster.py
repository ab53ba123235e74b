"""The Params that say where a fit runs, and how it survives."""

from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams, SecretParam, accessors


class ClusterParams(HasParams):
    """Workers, staging and reporting"""

    numWorkers = AutoParam("Spark tasks that train together.", to.whole(1), 1)
    getNumWorkers, setNumWorkers = accessors(numWorkers)

    coresPerWorker = AutoParam(
        "Threads of one worker. If unset, all cores that the fit has to itself, as far as the "
        "network is large enough to gain from them.",
        to.whole(1),
    )
    getCoresPerWorker, setCoresPerWorker = accessors(coresPerWorker)

    networkInterface = AutoParam(
        "Through which workers reach each other, such as 'eth0'. If unset, the one that has the "
        "executor's own address.",
        to.text,
    )
    getNetworkInterface, setNetworkInterface = accessors(networkInterface)

    storePath = AutoParam(
        "Where rows are staged as Parquet: a path or URL that the driver and all executors reach. "
        "If unset, Spark's setting spark.dlml.storePath, or else each worker's own disk.",
        to.path,
    )
    getStorePath, setStorePath = accessors(storePath)

    storageOptions = SecretParam(
        "Credentials and endpoints for storePath, checkpointPath and fitOnParquet. They are never "
        "shown, logged or saved, and are refused in a grid."
    )
    getStorageOptions, setStorageOptions = accessors(storageOptions)

    dataBackend = AutoParam(
        "What stages and reads the rows: 'arrow', or on Spark 3.5 also 'petastorm'.",
        to.one_of("arrow", "petastorm"),
        "arrow",
    )
    getDataBackend, setDataBackend = accessors(dataBackend)

    memoryLimit = AutoParam(
        "Bytes (or '2g') of rows that one worker holds; more are streamed. If unset, a quarter of "
        "the worker's share of its machine's memory, or of what Spark allows Python.",
        to.size,
    )
    getMemoryLimit, setMemoryLimit = accessors(memoryLimit)

    logToMlflow = AutoParam("Whether a fit logs to the MLflow run that is active.", to.flag, True)
    getLogToMlflow, setLogToMlflow = accessors(logToMlflow)

    verbose = AutoParam(
        "0 is silent, 1 shows a progress bar, and 2 adds a line for each epoch.", to.verbosity, 1
    )
    getVerbose, setVerbose = accessors(verbose)


class RecoveryParams(HasParams):
    """Failures"""

    checkpointPath = AutoParam(
        "A path or URL, which the driver and all executors reach, where checkpoints outlast the "
        "fit. A fit that finds its own there goes on from the latest.",
        to.path,
    )
    getCheckpointPath, setCheckpointPath = accessors(checkpointPath)

    forceResume = AutoParam(
        "Whether to go on from checkpointPath although the starting weights or the code differ.",
        to.flag,
        False,
    )
    getForceResume, setForceResume = accessors(forceResume)

    maxRestarts = AutoParam(
        "How often training starts again after losing a worker.", to.whole(0), 2
    )
    getMaxRestarts, setMaxRestarts = accessors(maxRestarts)

    timeout = AutoParam(
        "The most seconds to wait for a silent worker, for executors to start, "
        "or for slots that cannot be counted.",
        to.number(2, closed=True),
        600,
    )
    getTimeout, setTimeout = accessors(timeout)
