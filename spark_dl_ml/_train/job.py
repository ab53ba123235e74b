"""What the driver sends to each rank, and what comes back."""

from dataclasses import dataclass
from typing import Literal

from spark_dl_ml._core.framework import EpochRecord
from spark_dl_ml._core.parallelism import Parallelism
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._loader.collator import Collator
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train.checkpoints import Checkpoint, CheckpointFolder


@dataclass(frozen=True)
class TrainResult:
    history: tuple[EpochRecord, ...] = ()
    kept_epoch: int = 0
    """The epoch whose weights the fit returns, or would if it ended now."""
    network: dict[str, str] | None = None
    """The trained network's files in the store, once training has ended."""


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    """All that the driver tells a rank."""

    framework: str
    variant: str | None
    initializes_once: bool
    parallelism: Parallelism
    device: str
    setup: bytes
    """The `TrainSetup`, still pickled so that a worker without the user's modules can say so."""
    shuffle_seed: int | None
    collator: Collator
    manifest: Manifest
    store: FileStore
    network: dict[str, str]
    """The untrained network's files in the store."""
    checkpoints: CheckpointFolder
    checkpoints_for: Literal["pauses", "restarts", "new drivers"]
    """What the checkpoints are for, which decides how often one is written."""
    checkpoint_seconds: float
    attempt: str = ""
    """An id that tells this attempt's files from those of a rank that Spark has not yet killed."""
    resume: Checkpoint | None = None
    pause_after: int | None = None
    """The epoch after which to pause, for successive halving."""
