"""A shard's batches as one sequence, pass after pass, from which an epoch takes any stretch."""

from collections.abc import Generator, Iterator
from itertools import count, islice

from spark_dl_ml._loader.collator import Batch
from spark_dl_ml._loader.shard import Shard


class Passes:
    def __init__(self, shard: Shard, batch_size: int) -> None:
        self._shard, self._batch_size, self._position = shard, batch_size, 0
        self._batches = self._from(0)

    def take(self, start: int, stop: int) -> Iterator[Batch]:
        """Yield these steps' batches. Going on from the last stretch reads no row again."""
        if start != self._position:
            self.close()
            self._batches, self._position = self._from(start), start
        for batch in islice(self._batches, stop - start):
            self._position += 1
            yield batch

    def close(self) -> None:
        self._batches.close()

    def _from(self, step: int) -> Generator[Batch, None, None]:
        done, skip = divmod(step, self._shard.count_steps(self._batch_size))
        for number in count(done + 1):
            yield from self._shard.batches(number, self._batch_size, skip)
            skip = 0
