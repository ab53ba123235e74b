"""What the driver can tell of a fit's GPUs before any row is staged."""

import warnings

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.framework import Framework
from spark_dl_ml._core.parallelism import SPLIT_NEEDS_OWN_GPUS
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.rank import Resources, nothing


def check_device(shares_machine: bool, framework: Framework, config: TrainConfig) -> None:
    """Ranks on other machines make the same checks when they start."""
    if config.device == "cpu":
        _check_params(config, on_gpu=False)
    if config.device == "cpu" or not shares_machine:
        return
    listed = Resources(cores=1, gpu_address=None, local=True).usable_gpus(config.device)
    found = framework.gpu_count() > 0
    if found and not listed:
        warnings.warn(
            f"{framework.engine} finds a GPU, but nvidia-smi lists none, so this fit runs on the "
            "CPU. On Linux, set CUDA_VISIBLE_DEVICES before Spark starts.",
            stacklevel=2,
        )
    on_gpu = bool(listed) and gpus.confirm(found, config.device, framework.engine, nothing)
    _check_params(config, on_gpu)
    if on_gpu and config.parallelism.splits_weights and config.workers > len(listed):
        raise ConfigError(SPLIT_NEEDS_OWN_GPUS)
    if on_gpu:
        warn_of_hoarding(framework)


def _check_params(config: TrainConfig, on_gpu: bool) -> None:
    config.check_device(on_gpu)
    if config.parallelism.cpu_offload and not on_gpu:
        warnings.warn("cpuOffload does nothing, since this fit runs on CPUs.", stacklevel=2)


def warn_of_hoarding(framework: Framework) -> None:
    """For a driver whose tasks use the GPUs of its own machine."""
    if framework.hoards_gpu_memory():
        warnings.warn(
            "TensorFlow has taken nearly all GPU memory in this process, so Spark's tasks will "
            "find little. Restart Python, and set the environment variable "
            "TF_FORCE_GPU_ALLOW_GROWTH=true before you build a model.",
            stacklevel=2,
        )
