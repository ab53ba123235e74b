"""Seeds the random numbers of a block or a process, and derives seeds from others."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from spark_dl_ml._network.framework import Framework

# Random state belongs to the process, and CrossValidator fits from several threads.
_RANDOM_STATE = threading.RLock()


@contextmanager
def seeded(framework: Framework, seed: int) -> Iterator[None]:
    """Seed Python, NumPy and the framework for a block, and put their states back afterwards."""
    with _RANDOM_STATE, framework.building(seed):
        before = random.getstate(), np.random.get_state()
        seed_python(seed)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])


def seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0] >> 1)
