"""Imports Keras on the right backend, which cannot be changed afterwards."""

import os
import sys

from spark_dl_ml._dependencies import check_installed, release, version_of
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.framework import Framework

_BACKENDS = ("tensorflow", "torch")


def load(wanted: str | None) -> Framework:
    """Import Keras on the driver's backend, if that is `wanted`, or else on its usual one."""
    if wanted and "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = wanted
    on_tensorflow = os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow"
    if (
        on_tensorflow
        and release(version_of("numpy")) < (2,)
        and release(version_of("tensorflow")) >= (2, 22)
    ):
        raise ConfigError(
            "TensorFlow 2.22 crashes beside NumPy 1. Run: pip install 'tensorflow<2.22'"
        )
    try:
        import keras
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"Keras needs module {error.name!r}, which a Python process here cannot import. "
            "Install it, or set the environment variable KERAS_BACKEND to 'tensorflow' or 'torch'."
        ) from None
    backend = keras.backend.backend()
    if wanted and backend != wanted:
        raise ConfigError(
            f"The driver runs Keras on {wanted}, but other code has imported it on {backend} in a "
            f"worker. Start Spark with spark.executorEnv.KERAS_BACKEND={wanted}."
        )
    if backend not in _BACKENDS:
        raise ConfigError(
            f"Keras runs on its {backend} backend, but only 'tensorflow' and 'torch' are "
            "supported. Set the environment variable KERAS_BACKEND before Keras is imported."
        )
    check_installed(backend)
    from spark_dl_ml._keras import internals
    from spark_dl_ml._keras.framework import Keras

    internals.patch_for_numpy_1()
    return Keras()
