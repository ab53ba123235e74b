"""The network of `Recommender`, and its steps for training and for scoring."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from spark_dl_ml._data.arrays import list_array

CONTEXT = 50
"""The items before a cut that represent the user in training."""
_NEGATIVES = 512
_POPULARITY_POWER = 0.75
_SCORES_AT_ONCE = 1 << 22
_GROUP = 16
_NDCG_AT = 10

Batch = tuple[list[bytes], list[bytes]]
"""Each history's items and ratings. As bytes they need no padding to the longest."""


class Clicks(NamedTuple):
    """Several users' histories, end to end and each with its oldest click first."""

    items: Tensor
    ratings: Tensor
    lengths: Tensor

    @classmethod
    def of_padded(cls, items: Tensor, ratings: Tensor) -> "Clicks":
        return cls(items[items >= 0].long(), ratings[items >= 0], (items >= 0).sum(1))

    @property
    def users(self) -> Tensor:
        return torch.repeat_interleave(self.lengths)

    @property
    def starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    @property
    def places(self) -> Tensor:
        """Each click's place in its history."""
        return torch.arange(len(self.items), device=self.items.device) - self.starts[self.users]


class HistoryEncoder(nn.Module):
    """Represents a user by a weighted sum of their items' embeddings, and scores by dot products.

    Items are indices into `counts`. The last factor is 1 for a user, and for an item the logarithm
    of its popularity. So a user with no history gets the popular items.

    >>> model.getModel().item_factors()
    """

    __module__ = "spark_dl_ml.models"

    counts: Tensor
    popularity: Tensor
    cumulative: Tensor

    def __init__(
        self,
        counts: Sequence[float],
        rank: int,
        is_ordered: bool,
        usual_rating: float,
        prior: float,
    ) -> None:
        super().__init__()
        self.is_ordered, self.usual_rating, self.prior = is_ordered, usual_rating, prior
        # Without times, drawing a new order in each pass does the work of dropout.
        self.targets, self.dropped = (5, 0.3) if is_ordered else (3, 0.0)
        self.register_buffer("counts", torch.tensor(counts).float().clamp_min(0.5))
        chances = self.counts.double() ** _POPULARITY_POWER
        self.register_buffer("popularity", (chances / chances.mean()).log().float())
        self.register_buffer("cumulative", chances.cumsum(0) / chances.sum())

        def sparse(values: Tensor) -> nn.Embedding:
            """With sparse gradients, a step touches only the items that are in it."""
            return nn.Embedding.from_pretrained(values, freeze=False, sparse=True)

        self.clicked = sparse(torch.randn(len(counts), rank - 1) / 20)
        self.offered = sparse(torch.randn(len(counts), rank - 1) / 20)
        self.shared = sparse(torch.zeros(1, rank - 1))
        self.recency = sparse(-torch.arange(1.0, CONTEXT + 1).log()[:, None] / 2)

    def forward(self, items: Tensor, ratings: Tensor, *_: Tensor) -> Tensor:
        """Return the factors of users whose histories are padded with -1."""
        return self.user_factors(Clicks.of_padded(items, ratings))

    def user_factors(self, clicks: Clicks) -> Tensor:
        weights, used = self.confidence(clicks.ratings), clicks.lengths
        if self.is_ordered:
            ages = clicks.lengths[clicks.users] - 1 - clicks.places
            weights = weights * self.by_age(ages.clamp_max(CONTEXT - 1)) * (ages < CONTEXT)
            used = used.clamp_max(CONTEXT)
        sums = functional.embedding_bag(
            clicks.items, self.clicked.weight, clicks.starts, mode="sum", per_sample_weights=weights
        )
        squares = weights.new_zeros(len(used)).index_add(0, clicks.users, weights.square())
        # Training saw at most CONTEXT items, less those that it dropped.
        size = ((1 - self.dropped) * CONTEXT / used.clamp_min(CONTEXT) / (squares + 1e-12)).sqrt()
        factors = (sums * size[:, None] + self.shared.weight) * (squares > 0)[:, None]
        return functional.pad(factors, (0, 1), value=1)

    def item_factors(self, items: Tensor | slice = slice(None)) -> Tensor:
        return torch.cat([self.offered.weight[items], self.popularity[items, None]], 1)

    def confidence(self, ratings: Tensor) -> Tensor:
        return torch.log2(1 + ratings.clamp_min(0) / self.usual_rating)

    def by_age(self, ages: Tensor) -> Tensor:
        return self.recency(ages)[..., 0].exp()

    def score_blocks(
        self, queries: Tensor, left_out: Clicks | None, by_cosine: bool = False
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield the first item of each block, and the queries' scores for the block's items."""
        width = max(1, _SCORES_AT_ONCE // len(queries) // _GROUP) * _GROUP
        users = left_out and left_out.users
        for start in range(0, len(self.counts), width):
            block = slice(start, start + width)
            scores = queries @ (self.directions(block) if by_cosine else self.item_factors(block)).T
            if left_out and users is not None:
                within = (left_out.items >= start) & (left_out.items < start + width)
                scores[users[within], left_out.items[within] - start] = -torch.inf
            yield start, scores

    def directions(self, items: Tensor | slice) -> Tensor:
        """Return unit vectors, which are alike for items that are clicked in like company."""
        both = torch.cat([self.clicked.weight[items], self.offered.weight[items]], 1)
        return functional.normalize(both)


def best_of(blocks: Iterator[tuple[int, Tensor]], k: int) -> tuple[Tensor, Tensor]:
    """Return each query's `k` highest scores over all blocks, and their items."""
    kept: list[tuple[Tensor, Tensor]] = []
    for start, scores in blocks:
        values, places = top(scores, k)
        values, items = (torch.cat(e, 1) for e in zip(*kept, (values, places + start), strict=True))
        values, places = top(values, k)
        kept = [(values, items.gather(1, places))]
    return kept[0]


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `topk`, but quicker: the k best are all within the k groups with the highest maximum."""
    rows, width = scores.shape
    if width % _GROUP or width < 4 * k * _GROUP:
        return scores.topk(min(k, width))
    groups = scores.reshape(rows, _GROUP, -1).amax(1).topk(k).indices
    members = torch.arange(0, width, width // _GROUP, device=scores.device)
    places = (groups[:, :, None] + members).flatten(1)
    values, chosen = scores.gather(1, places).topk(k)
    return values, places.gather(1, chosen)


def train_step(network: Any, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
    """Cut the histories every few clicks, and predict the clicks after each cut from those before.

    `first` says where in each history its cuts may begin. Without times, the order is random.
    """
    items, ratings, first = batch
    clicks = Clicks.of_padded(items, ratings)
    if not network.training:
        return _validate(network, clicks)
    users, places, device = clicks.users, clicks.places, items.device
    if not network.is_ordered:
        order = (users + torch.rand(len(users), dtype=torch.float64, device=device)).argsort()
        clicks = Clicks(clicks.items[order], clicks.ratings[order], clicks.lengths)
    phases = torch.randint_like(clicks.lengths, network.targets)
    is_cut = ((places + phases[users]) % network.targets == 0) & (places >= first.flatten()[users])
    user, cut = users[is_cut], places[is_cut, None]
    start, length = clicks.starts[user, None], clicks.lengths[user, None]
    ages, ahead = torch.arange(CONTEXT, device=device), torch.arange(network.targets, device=device)
    before, after = start + (cut - 1 - ages) % length, start + (cut + ahead) % length
    confidence = network.confidence(clicks.ratings)
    weights = confidence[before] * (torch.rand(before.shape, device=device) > network.dropped)
    if network.is_ordered:
        weights, is_target = weights * (ages < cut) * network.by_age(ages), cut + ahead < length
    else:  # The history is a ring.
        targets = (length // 2).clamp_max(network.targets)
        weights, is_target = weights * (ages < length - targets), ahead < targets

    # Each item is looked up once, which keeps the sparse gradients small.
    own, as_own, repeats = clicks.items.unique(return_inverse=True, return_counts=True)
    clicked, offered = network.clicked(own), network.offered(own)
    queries = network.shared(own.new_zeros(1)) + functional.embedding_bag(
        as_own[before], clicked, mode="sum", per_sample_weights=functional.normalize(weights)
    )
    scores = (functional.embedding(as_own[after], offered) * queries[:, None]).sum(2)
    scores = scores + network.popularity[clicks.items[after]]
    losses = functional.softplus(_log_sum_of_unclicked(network, queries, clicks, user) - scores)
    counted = confidence[after] * is_target
    # A Gaussian prior on each item, of which each of its clicks bears a part.
    squares = clicked.square().sum(1) + offered.square().sum(1)
    prior = network.prior * (squares * repeats / network.counts[own]).sum() / len(users)
    loss = (losses * counted).sum() / counted.sum().clamp_min(1e-12)
    return {"loss": loss + prior, "count": counted.sum()}


def _log_sum_of_unclicked(network: Any, queries: Tensor, clicks: Clicks, user: Tensor) -> Tensor:
    """Estimate the log-sum-exp of each query's scores for the items that its user did not click.

    Items are drawn by the very popularity that is part of a score, so that part cancels.
    """
    draws = torch.rand(_NEGATIVES, dtype=torch.float64, device=user.device)
    drawn = torch.searchsorted(network.cumulative[:-1], draws)
    drawn, repeats = drawn.unique(return_counts=True)
    places = torch.searchsorted(drawn, clicks.items).clamp_max(len(drawn) - 1)
    is_drawn = drawn[places] == clicks.items
    offsets = (repeats * len(network.counts) / _NEGATIVES).log().repeat(len(clicks.lengths), 1)
    offsets[clicks.users[is_drawn], places[is_drawn]] = -1e4
    return offsets[user].addmm(queries, network.offered(drawn).T).logsumexp(1, keepdim=True)


def _validate(network: Any, clicks: Clicks) -> dict[str, Tensor]:
    """Rank each user's last click among all the items that they had not clicked before."""
    is_last = clicks.places == clicks.lengths[clicks.users] - 1
    earlier = Clicks(clicks.items[~is_last], clicks.ratings[~is_last], clicks.lengths - 1)
    queries = network.user_factors(earlier)
    own = (queries * network.item_factors(clicks.items[is_last])).sum(1)
    total, higher = own, torch.zeros_like(own)
    for _, scores in network.score_blocks(queries, clicks):
        total = total.logaddexp(scores.logsumexp(1))
        higher += (scores > own[:, None]).sum(1)
    gains = (higher < _NDCG_AT) / torch.log2(higher + 2)
    return {"loss": (total - own).mean(), "ndcg": gains.mean()}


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
