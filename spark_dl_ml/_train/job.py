"""What the driver sends to each rank, and what comes back."""

from dataclasses import dataclass, field, replace
from typing import Literal

from typing_extensions import Self

from spark_dl_ml._data.collator import Collator
from spark_dl_ml._data.manifest import Totals
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train.checkpoints import Checkpoint, CheckpointFolder
from spark_dl_ml._train.config import Parallelism
from spark_dl_ml._train.trainer import EpochRecord


@dataclass(frozen=True)
class TrainResult:
    history: tuple[EpochRecord, ...] = ()
    kept_epoch: int = 0
    """The epoch whose weights the fit returns, or would if it ended now."""
    network: dict[str, str] | None = None
    """The trained network's files in the store, once training has ended."""

    @staticmethod
    def merged(by_rank: "list[TrainResult]") -> "TrainResult":
        """Add to rank 0's result the files that the others wrote."""
        files = {name: stored for each in by_rank for name, stored in (each.network or {}).items()}
        return replace(by_rank[0], network=files or None)


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a transport needs to know of the work that ranks do on staged rows."""

    totals: dict[bool, Totals]
    """The size of the held-out rows, and of the others."""
    shuffle_seed: int | None
    store: FileStore
    parallelism: Parallelism = field(default_factory=Parallelism)

    @property
    def files(self) -> list[str]:
        """The files in `store` that a rank reads."""
        return []

    def moved_to(self, store: FileStore, world: int) -> Self:
        """Return the job for a rank that has its own copy of the store."""
        return replace(self, store=store)


@dataclass(frozen=True, kw_only=True)
class TrainJob(Job):
    """All that the driver tells a rank of a fit."""

    framework: str
    variant: str | None
    initializes_once: bool
    owns_loop: bool
    device: str
    would_gain_from_bfloat16: bool
    setup: bytes
    """The `TrainSetup`, still pickled so that a worker without the user's modules can say so."""
    collator: Collator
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

    @property
    def preprocesses_in_threads(self) -> bool:
        return bool(self.collator.preprocess and self.collator.preprocess.is_thread_safe)

    @property
    def files(self) -> list[str]:
        resumed = self.resume.names if self.resume and self.checkpoints.store == self.store else []
        return [*self.network.values(), *resumed]

    def moved_to(self, store: FileStore, world: int) -> Self:
        if self.checkpoints.store == self.store:
            return replace(self, store=store, checkpoints=replace(self.checkpoints, store=store))
        # Having lost a shuffle's files, Spark starts a lone task afresh.
        return replace(
            self, store=store, resume=self.checkpoints.latest() if world == 1 else self.resume
        )
