"""The training that Spark's docs lead to: Parquet, `TorchDistributor` and a `DataLoader`."""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import pyarrow.parquet as pq
import torch
from pyspark import cloudpickle
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import DataFrame
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def fit(train: DataFrame, test: DataFrame | None = None, *, workers: int, **settings: Any) -> dict:
    """Returns the weights, and each epoch's seconds. `settings` are those of `_train`."""
    cloudpickle.register_pickle_by_value(__import__("benchmarks"))
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in {"train": train, "test": test}.items():
            if rows is not None:
                if isinstance(rows.schema["features"].dataType, VectorUDT):
                    rows = rows.withColumn("features", vector_to_array("features", "float32"))
                rows.write.parquet(f"{folder}/{name}")
        # On the driver's machine and with no GPU address from Spark, which is its cheapest way.
        distributor = TorchDistributor(workers, local_mode=True, use_gpu=False)
        return distributor.run(lambda: _train(folder, **settings))


def _read(path: str) -> tuple[torch.Tensor, torch.Tensor]:
    table = pq.read_table(path)
    x = table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return torch.tensor(x), torch.tensor(table["label"].to_numpy()).long()


def _train(
    folder: str,
    network: Callable[[], nn.Module],
    epochs: int,
    batch_size: int,
    device: str,
    goal: float | None = None,
) -> dict:
    """With a `goal`, it stops at that test accuracy."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo")
    world = distributed.get_world_size()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    bare = network().to(device)
    model = nn.parallel.DistributedDataParallel(bare) if world > 1 else bare
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    rows = TensorDataset(*_read(f"{folder}/train"))
    test = [each.to(device) for each in _read(f"{folder}/test")] if goal else None
    sampler = DistributedSampler(rows)
    loader = DataLoader(rows, batch_size // world, sampler=sampler, pin_memory=device == "cuda")
    seconds, accuracy = [], 0.0
    for epoch in range(epochs):
        started = time.perf_counter()
        sampler.set_epoch(epoch)
        model.train()
        for x, y in loader:
            x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        loss.item()
        seconds.append(time.perf_counter() - started)
        if test:
            with torch.no_grad():
                accuracy = (bare.eval()(test[0]).argmax(1) == test[1]).float().mean().item()
            if accuracy >= goal:
                break
    distributed.destroy_process_group()
    return {"weights": bare.cpu().state_dict(), "seconds": seconds, "accuracy": accuracy}
