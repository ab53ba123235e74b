"""The `predictStep`s of a `RecommenderModel`. Each takes the network and a batch of histories."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from spark_dl_ml._data.arrays import list_array
from spark_dl_ml.models._history_encoder import Clicks, best_of, top

Batch = tuple[list[bytes], list[bytes]]
"""Each history's items and ratings. As bytes they need no padding to the longest."""


def with_ids(network: Any, ids: pa.Array) -> Any:
    """Store the items' ids among the weights, so that they reach each executor once."""
    _, ends, characters = ids.cast(pa.large_string()).buffers()
    network.register_buffer("id_ends", torch.tensor(np.frombuffer(ends, np.int64)))
    network.register_buffer("id_bytes", torch.tensor(np.frombuffer(characters, np.uint8)))
    return network


def user_factors(network: Any, batch: Batch) -> Tensor:
    return network.user_factors(_clicks(network, batch))


def item_factors(network: Any, batch: Batch) -> Tensor:
    return network.item_factors(_clicks(network, batch).items)


def best_items(network: Any, batch: Batch, k: int, excludes_seen: bool) -> pa.Array:
    queries = network.user_factors(clicks := _clicks(network, batch))
    blocks = network.score_blocks(queries, clicks if excludes_seen else None)
    return _by_query(network, *best_of(blocks, k))


def similar_items(network: Any, batch: Batch, k: int) -> pa.Array:
    queries = network.directions((clicks := _clicks(network, batch)).items)
    return _by_query(network, *best_of(network.score_blocks(queries, clicks, by_cosine=True), k))


def best_users(
    network: Any, batch: Batch, k: int, excludes_seen: bool, among: np.ndarray | None
) -> pa.Array:
    """List for each user the items for which they are among this batch's `k` best users."""
    queries = network.user_factors(clicks := _clicks(network, batch))
    found = []
    for start, scores in network.score_blocks(queries, clicks if excludes_seen else None):
        items = np.arange(start, start + scores.shape[1])
        if among is not None:
            items = items[np.isin(items, among)]
            scores = scores[:, items - start]
        values, users = (each.flatten().cpu().numpy() for each in top(scores.T, k))
        found.append((users, items.repeat(min(k, len(queries))), values))
    users, items, values = map(np.concatenate, zip(*found, strict=True))
    order = users.argsort()
    return _as_lists(network, len(queries), users[order], items[order], values[order])


def _clicks(network: Any, batch: Batch) -> Clicks:
    items, ratings = (b"".join(each) for each in batch)
    arrays = np.frombuffer(items, np.int64), np.frombuffer(ratings, np.float32)
    lengths = [len(each) // 8 for each in batch[0]]
    return Clicks(*(torch.tensor(e, device=network.counts.device) for e in (*arrays, lengths)))


def _by_query(network: Any, values: Tensor, items: Tensor) -> pa.Array:
    queries = np.arange(len(values)).repeat(values.shape[1])
    flat = (each.flatten().cpu().numpy() for each in (items, values))
    return _as_lists(network, len(values), queries, *flat)


def _as_lists(network: Any, count: int, queries: np.ndarray, *pairs: np.ndarray) -> pa.Array:
    """Group items and scores by their query, without those that were left out."""
    queries, items, values = (each[pairs[1] > -np.inf] for each in (queries, *pairs))
    if not hasattr(network, "ids"):
        buffers = (pa.py_buffer(each.cpu().numpy()) for each in (network.id_ends, network.id_bytes))
        network.ids = pa.LargeStringArray.from_buffers(len(network.counts), *buffers)
    fields = [network.ids.take(items).cast(pa.string()), pa.array(values)]
    entries = pa.StructArray.from_arrays(fields, ["item", "rating"])
    return list_array(entries, np.bincount(queries, minlength=count))
