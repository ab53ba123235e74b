"""Takes hold of `checkpointPath`, and chooses the checkpoint from which a launch resumes."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._log import log
from spark_dl_ml._ml.fit.identity import FitIdentity, start_of
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train.checkpoints import CheckpointFolder
from spark_dl_ml._train.job import TrainJob
from spark_dl_ml._train.planner import TrainPlan
from spark_dl_ml._worker import channel

# From its launch until its model is made, a fit has a file of this name at checkpointPath, followed
# by the fingerprint of its starting weights and by its trial.
_UNFINISHED = "_unfinished-"
_RUNNING = "_running-"
_RENEWAL_SECONDS = 2
_PATIENCE_SECONDS = 10
# Spark looks for cancelled tasks every 2 seconds, and kills their Python 2 seconds later. A rank
# in a process of its own takes another second to notice.
_KILL_SECONDS = 6


class Recovery:
    """Holds `checkpointPath` for a fit, and refuses a folder with another fit's checkpoints."""

    def __init__(
        self, folder: Location, identity: FitIdentity, point: list[Any] | None, workspace: ExitStack
    ) -> None:
        """`point` tells a point of a grid from the others. It is None for a fit on its own."""
        self._identity, self._point, self._workspace = identity, point, workspace
        self._store = FileStore(folder, "checkpointPath").claim()
        if point is None:  # A point's subfolder is named for the rows too, so it is not yet known.
            workspace.enter_context(lease(self._store))
            known = identity.before_staging(self._store)
            if earlier := known.peek():
                identity.check_code(known, earlier)

    def checkpoints_of(self, plan: TrainPlan, manifest: Manifest) -> CheckpointFolder:
        """Make the checks that need the network and the rows, and return the fit's own folder."""
        identity, trial = self._identity, "only"
        own = identity.after_staging(self._store, plan, manifest)
        if self._point is not None:
            trial = identity.name_trial(own, self._point)
            own = replace(own, store=self._store.child(trial).claim())
            self._workspace.enter_context(lease(own.store))
        self._earlier_marks = [name for name in self._store.names() if name.startswith(_UNFINISHED)]
        if earlier := own.peek():
            identity.check_code(own, earlier)
            identity.check_split(own, earlier)
            # After a failure other starting weights are allowed, as a new driver draws them anew.
            # A trial that has finished is still part of a search that has not.
            suffix = trial if self._point is None else "trial-"
            mark = f"{_UNFINISHED}{start_of(own, earlier)}-{suffix}"
            if not any(name.startswith(mark) for name in self._earlier_marks):
                identity.check_start(own, earlier)
        self._own, self._earlier_attempts = own, own.attempts_present()
        self._trial, self._mark = trial, f"{_UNFINISHED}{start_of(own)}-{trial}"
        return own

    def begin(self) -> None:
        """Mark the fit as unfinished, so that a new driver may complete it."""
        self._store.write({self._mark: b""})

    def finish(self) -> None:
        """Remove its mark, and if it has trained, the marks of the fits that died before it."""
        # A search that is run again passes its finished trials before it gets to the others.
        trained = self._own.attempts_present() != self._earlier_attempts
        stale = [name for name in self._earlier_marks if trained or name.endswith(self._trial)]
        self._store.discard([self._mark, *stale])


def next_attempt(job: TrainJob, workers: int, epochs: int, until: int | None) -> TrainJob:
    """Return the job for a first launch or a restart, which resumes from the latest checkpoint."""
    checkpoints = replace(job.checkpoints, layout=job.checkpoints.layout | {"workers": workers})
    if resume := checkpoints.latest():
        log.info("Training resumes after %d epochs and %d steps", *resume.position)
    if resume and resume.position > (epochs, 0):
        raise ConfigError(
            f"epochs is {epochs}, but checkpointPath holds a checkpoint from after "
            f"{resume.epoch} epochs{f' and {resume.step} steps' if resume.step else ''}. Raise "
            "epochs, or choose another folder."
        )
    if resume and resume.epoch == epochs and job.checkpoints_for == "new drivers":
        warn(
            f"checkpointPath holds all {epochs} epochs already, so this fit trains none and "
            "returns those weights."
        )
    # From now on, what any other fit writes there is neither resumed nor deleted.
    attempt = uuid.uuid4().hex[:12]
    attempts = (checkpoints.attempts or checkpoints.attempts_present()) | {attempt}
    checkpoints = replace(checkpoints, attempts=attempts)
    return replace(job, checkpoints=checkpoints, resume=resume, attempt=attempt, pause_after=until)


@contextmanager
def lease(store: FileStore) -> Iterator[None]:
    """Keep a second fit out of a folder of checkpoints for as long as this block runs.

    The holder rewrites a file of its own every few seconds. One that stops changing was left by a
    driver that died. No clocks are compared, and no store needs to lock anything.
    """
    name, written = f"{_RUNNING}{time.time_ns()}-{uuid.uuid4().hex[:8]}", b""

    def renew() -> None:
        nonlocal written
        if (now := b"%d" % (time.monotonic() // _RENEWAL_SECONDS)) != written:
            store.write({name: now})
            written = now

    def leases() -> set[str]:
        return {each for each in store.names() if each.startswith(_RUNNING)}

    earlier = leases()
    try:
        renew()
        with channel.every_second(renew):
            # Of two fits that start at the same moment, the one with the lower name goes first.
            _wait_out(store, sorted(earlier | {each for each in leases() if each < name}))
            yield
    finally:
        store.discard([name])


def wait_for_cancelled_workers() -> None:
    """Wait, with the lease held, until a cancelled job's workers can write no more checkpoints."""
    log.info("Waiting %d seconds for Spark to stop the workers", _KILL_SECONDS)
    time.sleep(_KILL_SECONDS)


def _wait_out(store: FileStore, earlier: list[str]) -> None:
    """Remove the leases of drivers that died, and refuse the folder if one is still renewed."""

    def look() -> dict[str, bytes | None]:
        return {name: _read(store, name) for name in earlier}

    first, deadline = look(), time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and set((now := look()).values()) - {None}:
        if any(now[name] not in (None, first[name]) for name in earlier):
            raise ConfigError(
                f"checkpointPath {store.location.url!r} is in use by another fit, which is still "
                "running. Give each fit a folder of its own."
            )
        time.sleep(0.25)
    store.discard(earlier)


def _read(store: FileStore, name: str) -> bytes | None:
    try:
        return bytes(store.get({name: name})[name])
    except ConfigError:  # Its fit has just ended.
        return None
