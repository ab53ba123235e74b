"""A machine with two GPUs, simulated on the CPU: `python -m tests.simulated_gpu COMMAND...`.

Every Python process under the command gets a torch that takes "cuda". It shows that tensors are on
the device where they are needed. It has no real streams, memory limits, kernels or NCCL, and no
TensorFlow.
"""

import os

IS_ON = "SIMULATED_GPUS" in os.environ
GPUS = os.environ.get("SIMULATED_GPUS", "").split()
