import os
import sys
from pathlib import Path
from uuid import uuid4

HERE = Path(__file__).parent

paths = [str(HERE / "site"), str(HERE.parents[1]), os.environ.get("PYTHONPATH")]
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
os.environ.update(
    SIMULATED_GPUS=f"GPU-{uuid4()} GPU-{uuid4()}",  # No other run shares these.
    KERAS_BACKEND="torch",
    PATH=f"{HERE / 'bin'}{os.pathsep}{os.environ['PATH']}",
    PYTHONPATH=os.pathsep.join(filter(None, paths)),
)
os.execvp(sys.argv[1], sys.argv[1:])
