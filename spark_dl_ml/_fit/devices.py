"""What the driver can tell of a fit's GPUs before any row is staged."""

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.framework import Framework
from spark_dl_ml._core.parallelism import SPLIT_NEEDS_OWN_GPUS
from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.rank import Resources, nothing


def check_device(shares_machine: bool, framework: Framework, config: TrainConfig) -> None:
    """Check `device` against this machine. Ranks on others make the same checks when they start."""
    if config.device == "cpu":
        _check_params(config, on_gpu=False)
    if config.device == "cpu" or not shares_machine:
        return
    listed = Resources(cores=1, gpu_address=None, local=True).usable_gpus(config.device)
    found = framework.gpu_count() > 0
    if found and not listed:
        warn(
            f"{framework.engine} finds a GPU, but nvidia-smi lists none, so this fit runs on the "
            "CPU. On Linux, set CUDA_VISIBLE_DEVICES before Spark starts."
        )
    on_gpu = bool(listed) and gpus.confirm(found, config.device, framework.engine, nothing)
    _check_params(config, on_gpu)
    if on_gpu and config.parallelism.splits_weights and config.workers > len(listed):
        raise ConfigError(SPLIT_NEEDS_OWN_GPUS)
    if on_gpu:
        framework.warn_of_hoarding()


def _check_params(config: TrainConfig, on_gpu: bool) -> None:
    config.check_device(on_gpu)
    if config.parallelism.cpu_offload and not on_gpu:
        warn("cpuOffload does nothing, since this fit runs on CPUs.")
    if config.precision == "tf32" and not on_gpu:
        warn("precision 'tf32' does nothing, since this fit runs on CPUs.")
