"""The `preprocess` that takes a raw table, and its form as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from spark_dl_ml._data.preprocessor import Preprocessor
from spark_dl_ml._encoding.columns import AsCategories, AsNumbers
from spark_dl_ml._errors import ConfigError

ENCODING_FILE = "encoding.json"


class EncodeTable(Preprocessor):
    """Turns a raw table into `(numbers, categories)`, in a way that it learns in `fit`.

    Numbers are standardized floats. Categories are indices, where 0 is for rare and unseen values.
    `categoricalCols` names numbers that are ids. A builder gets the sizes from `data_summary`.

    >>> TorchEstimator(model=build, loss="mse", preprocess=EncodeTable()).fit(raw)
    """

    __module__ = "spark_dl_ml.preprocess"

    # It is safe in threads too, but holds the GIL, for which they would make the steps wait.
    rowWise = True
    _in_fit = False

    def __init__(self, categoricalCols: Sequence[str] = ()) -> None:
        if isinstance(categoricalCols, str) or not all(isinstance(n, str) for n in categoricalCols):
            raise ConfigError(f"categoricalCols must be a list of names, not {categoricalCols!r}.")
        self.categoricalCols = list(categoricalCols)
        self.columns: list[dict[str, Any]] = []
        """What it has learned of each column. Only a fitted Model's copy has any."""

    def __call__(self, columns: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        self._check_learned()
        numbers = [each(columns[each.name], self._in_fit) for each in self._of_kind(AsNumbers)]
        categories = [each(columns[each.name]) for each in self._of_kind(AsCategories)]
        # Frameworks take no input of width 0.
        nothing = [np.zeros((len((numbers or categories)[0]), 1), np.int8)]
        return (
            np.concatenate(numbers or nothing, 1, dtype=np.float32),
            np.concatenate(categories or nothing, 1, dtype=np.int64),
        )

    def __repr__(self) -> str:
        return f"EncodeTable(categoricalCols={self.categoricalCols})"

    def __getstate__(self) -> dict[str, Any]:
        import_module(self.__module__)  # Or cloudpickle would not find the class there.
        state = {"categoricalCols": self.categoricalCols, "columns": self.columns}
        return state | {"_in_fit": True} if self._in_fit else state

    def _check_learned(self) -> None:
        if not self.columns:
            raise ConfigError(
                "This EncodeTable has learned nothing. Give it to an estimator as its whole "
                "preprocess, or take the one of a fitted model: model.getPreprocess()."
            )

    def _with(self, encodings: Sequence[AsNumbers | AsCategories]) -> "EncodeTable":
        """Return the copy that a fit trains with."""
        learned = EncodeTable(self.categoricalCols)
        learned.columns = list(map(asdict, encodings))
        learned._in_fit = True
        return learned

    def _for_scoring(self) -> "EncodeTable":
        (strict := EncodeTable(self.categoricalCols)).columns = self.columns
        return strict

    def _of_kind(self, kind: type) -> list[Any]:
        return [each for each in self._encodings if isinstance(each, kind)]

    @cached_property
    def _encodings(self) -> list[AsNumbers | AsCategories]:
        return [(AsCategories if "values" in each else AsNumbers)(**each) for each in self.columns]


def to_json(encoder: EncodeTable) -> bytes:
    return json.dumps(encoder._for_scoring().__getstate__()).encode()


def from_json(content: bytes) -> EncodeTable:
    vars(encoder := EncodeTable()).update(json.loads(content))
    return encoder


def spans(encoder: EncodeTable) -> list[tuple[int, slice]]:
    """Say for each column in which of the two results its values are, and where."""
    found, ends = [], [0, 0]
    for each in encoder._encodings:
        result, width = (0, len(each.quantiles)) if isinstance(each, AsNumbers) else (1, 1)
        found.append((result, slice(ends[result], ends[result] + width)))
        ends[result] += width
    return found


def summarize(encoder: EncodeTable, sample: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return what `data_summary` says of its two results, given a sample of the training rows."""
    numbers, categories = encoder._of_kind(AsNumbers), encoder._of_kind(AsCategories)
    statistics: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    of_numbers, of_categories = (
        {name: measure(values, 0).tolist() for name, measure in statistics.items()}
        for values in (np.sort(each, 0).astype(float) for each in encoder(sample))
    )
    counts = [each.counts for each in categories] or [[0]]
    of_numbers["quantiles"] = [edges for each in numbers for edges in each.quantiles] or [[]]
    of_numbers["columns"] = [each.name for each in numbers for _ in each.quantiles] or [""]
    of_categories["columns"] = [each.name for each in categories] or [""]
    return [of_numbers, of_categories | {"categories": list(map(len, counts)), "counts": counts}]
