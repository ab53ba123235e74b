"""The driver's and one rank's planning for a fit that is far larger than this machine.

Nothing is read: the listing and the tasks' manifests are made up, as `fitOnParquet` would get them.
"""

import pickle
from functools import partial

import pyarrow as pa

from benchmarks.harness import peak_megabytes, report, timed
from spark_dl_ml._data.manifest import Manifest, RowGroup, count_rows
from spark_dl_ml._storage import dataset
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._train import shard_plan

WORKERS, FILES, GROUPS_PER_FILE, GROUP_ROWS, TASKS = 1000, 100_000, 2, 500_000, 256


def name(file: int) -> str:
    return f"/day={file // 1000}/part-{file:06}-0f8fad5b-d9cb-469f-a165-70867728950e.parquet"


def surveyed(files: range) -> bytes:
    """What one task sends back, with a tenth of each row group held out."""
    (part := Manifest(())).add(
        RowGroup(path, index, rows, 260 * rows, held_out)
        for path in map(name, files)
        for index in range(GROUPS_PER_FILE)
        for held_out, rows in ((False, GROUP_ROWS * 9 // 10), (True, GROUP_ROWS // 10))
    )
    return pickle.dumps(part)


def plan(workers: int, files: int) -> tuple[float, int]:
    """Return the seconds of the driver and of one rank, and the bytes that the rank reads."""
    sizes = dict.fromkeys(map(name, range(files)), 1)
    parts = [surveyed(range(files * n // TASKS, files * (n + 1) // TASKS)) for n in range(TASKS)]

    def driver_and_rank() -> list:
        dataset.data_files(Location.of("/rows", {}), sizes)
        manifest = Manifest.merged((), map(pickle.loads, parts))
        assert count_rows(manifest.train + manifest.validation) == files * 1_000_000
        content = shard_plan.write(manifest, workers, seed=0)
        reader = shard_plan.PlannedReader(partial(pa.BufferReader, content), workers, iter)
        return [reader.entry(held_out, workers - 1) for held_out in (False, True)]

    seconds, entries = timed(driver_and_rank)
    return seconds, len(pickle.dumps(entries))


if __name__ == "__main__":
    report(
        "A rank's part of the plan, of 10 workers and 1,000 files", plan(10, 1000)[1] / 1024, "KiB"
    )
    seconds, size = plan(WORKERS, FILES)
    report(f"A rank's part, of {WORKERS:,} workers and {FILES:,} files", size / 1024, "KiB")
    report("Planning for 10^11 rows", seconds, "s", "under 10")
    report("Peak memory", peak_megabytes(), "MiB", "under 1,024")
