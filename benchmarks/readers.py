"""Shuffled batches of W from Parquet: the Arrow reader beside Petastorm's BatchedDataLoader.

Each reads what its own backend staged, in one process. Staging is not timed.
"""

import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import torch
from petastorm.pytorch import BatchedDataLoader
from petastorm.spark import SparkDatasetConverter, make_spark_converter

from benchmarks import workload
from benchmarks.harness import report, session, timed
from spark_dl_ml._data.collator import Collator
from spark_dl_ml._data.columns import TensorSpec
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._ml.fit.sources import FrameSource
from spark_dl_ml._ml.fit.transport import Rows, SharedStore
from spark_dl_ml._network.features import narrow
from spark_dl_ml._storage.store import temporary_store
from spark_dl_ml._train.shard import Shard


def ours(rows: Rows, epochs: int) -> Iterator[torch.Tensor]:
    features, label = rows.manifest.columns
    collator = Collator(
        inputs=(TensorSpec(columns=(features,), shape=(workload.WIDTH,), dtype="float32"),),
        labels=(TensorSpec(columns=(label,), shape=(), dtype="int64"),),
        weight=None,
        shapes=rows.manifest.shapes,
    )
    settings = {"rank": 0, "world": 1, "shuffle": True, "seed": 0, "memory_limit": 1 << 30}
    total, tables = rows.manifest.totals[False], rows.read(rows.manifest.train)
    with closing(Shard(total, tables, collator, **settings)) as shard:
        for epoch in range(epochs):
            for batch in shard.batches(epoch + 1, workload.BATCH_SIZE):
                torch.from_numpy(batch.labels[0])
                yield torch.from_numpy(batch.inputs[0])


def theirs(converter: SparkDatasetConverter, threads: int, epochs: int) -> Iterator[torch.Tensor]:
    with converter.make_torch_dataloader(
        workload.BATCH_SIZE,
        num_epochs=epochs,
        workers_count=threads,
        shuffling_queue_capacity=20_000,
        data_loader_fn=BatchedDataLoader,
    ) as loader:
        yield from (batch["features"] for batch in loader)


def seconds_for(read: Callable[[int], Iterator[torch.Tensor]], epochs: int) -> float:
    runs = [timed(lambda: sum(map(len, read(epochs)))) for _ in range(5)]
    assert {rows for _, rows in runs} == {epochs * workload.ROWS}
    return statistics.median(seconds for seconds, _ in runs)


def main(folder: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    spark = session()
    frame = workload.dataframe(spark, f"{folder}/w")
    spark.conf.set(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF, f"file://{folder}/cache")
    converter = make_spark_converter(frame)
    best = {
        epochs: min(seconds_for(partial(theirs, converter, n), epochs) for n in (1, 2, 4))
        for epochs in (1, workload.EPOCHS)
    }
    converter.delete()

    source = FrameSource(frame)
    selection = Selection(
        features=(narrow(source.schema.column("features", "featuresCol", "x"), "float32"),),
        preprocess=None,
        labels=(source.schema.column("label", "labelCol", "y"),),
        weight=None,
        indicator=None,
        validation_fraction=None,
        drop_invalid=False,
        seed=0,
    )
    with (
        temporary_store(None) as store,
        source.open(selection, SharedStore(source.engine, store)) as rows,
    ):
        for epochs, baseline in best.items():
            seconds = seconds_for(partial(ours, rows), epochs)
            report(f"{epochs} epoch(s): BatchedDataLoader, best of 1, 2, 4 threads", baseline, "s")
            report(f"{epochs} epoch(s): the Arrow reader", seconds, "s")
            report("  BatchedDataLoader / the Arrow reader", baseline / seconds, "x", "at least 5")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
