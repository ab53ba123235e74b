"""The labels and the weight that the Params ask for: columns, or else results of `preprocess`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spark_dl_ml._data.columns import Column
from spark_dl_ml._errors import DataError
from spark_dl_ml._network.hugging_face import MADE_LABELS


@dataclass(frozen=True, kw_only=True)
class Targets:
    labels: Mapping[str, Column | None]
    """The labels by name, with None for one that `preprocess` is to make."""
    weight: tuple[str, Column | None] | None
    problems: Mapping[str, str]
    """For each one that is to be made, why its column cannot serve."""
    are_optional: bool
    """Whether no label was named, and the step or the network may do without."""
    class_weight: Any

    def resolve(self, made: Sequence[Column], step: Any) -> tuple[list[Column], Column | None]:
        """Return the labels and the weight, given the results of `preprocess`."""
        left = {each.keyword: replace(each, name=each.keyword) for each in made if each.keyword}
        given, labels = dict(self.labels), []
        if step == "model" and self.are_optional and MADE_LABELS in left:
            given = {}  # A column that only happens to be called "label".
        for name, column in given.items():
            column = column or left.pop(name, None)
            if column is None and len(given) == 1:
                column = left.pop(MADE_LABELS, None)
            if column is None and not self.are_optional:
                raise self._not_made(name, made)
            labels += [column] if column else []
        if step is not None and MADE_LABELS in left:
            labels.append(left[MADE_LABELS])
        if self.weight is None:
            return labels, None
        name, column = self.weight
        if column is None and name not in left:
            raise self._not_made(name, made)
        return labels, column or left[name]

    def _not_made(self, name: str, made: Sequence[Column]) -> DataError:
        keys = [each.keyword for each in made if each.keyword]
        found = f"it returns {keys}" if keys else "it returns no dict"
        return DataError(f"{self.problems[name]} Or have preprocess return {name!r}: {found}.")
