"""Makes the slow imports once, in a process from which workers are then forked."""

import gc
import os
from importlib import import_module

from spark_dl_ml._worker import gpus

_BY_FRAMEWORK = {
    "torch": (
        *("torch._dynamo", "torch.distributed.optim", "torchmetrics"),
        "spark_dl_ml._torch.training.framework",
    ),
    "keras": ("keras",),
}

gc.disable()
# `conftest.py` names those that the chosen tests use. A machine with GPUs runs them elsewhere.
for framework in [] if gpus.visible() else os.environ.get("TESTED_FRAMEWORKS", "").split():
    for module in _BY_FRAMEWORK[framework]:
        import_module(module)
marked = [] if gpus.visible() else os.environ.get("TESTED_IMPORTS", "").split()
for module in (*marked, "pytest", "pyarrow.pandas_compat", "spark_dl_ml._ml.estimator"):
    import_module(module)
gc.freeze()
gc.enable()
