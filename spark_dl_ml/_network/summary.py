"""`data_summary`: what a model builder is told of the training rows. See docs/guide/models.md."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from spark_dl_ml._data.columns import Column, Shape, Shapes
from spark_dl_ml._data.moments import Moments


def describe(
    columns: Sequence[Column], shape: Shape, shapes: Shapes, moments: Mapping[str, Moments]
) -> dict[str, Any]:
    """Summarize an input or label. What `preprocess` makes is taken to be standardized."""
    lists: dict[str, list[Any]] = {name: [] for name in ("mean", "std", "min", "max", "categories")}
    for column in columns:
        size, known = prod(shapes[column.key]), dict(column.categories)
        own = moments.get(column.key) or Moments.of(np.repeat([[-1], [1]], size, axis=1))
        categories = np.array([known.get(place, 0) for place in range(size)])
        for name, values in zip(
            lists, (own.mean, own.std, own.least, own.most, categories), strict=True
        ):
            lists[name] += values.tolist()
    return {"columns": [column.name for column in columns], "shape": list(shape), **lists}
