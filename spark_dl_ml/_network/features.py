"""The Params that describe a network's inputs, with their columns resolved."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from spark_dl_ml._data import limits
from spark_dl_ml._data.columns import (
    Arrays,
    Column,
    Shape,
    Shapes,
    check_size,
    check_text,
    natural_shape,
)
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.framework import DeclaredInput, Framework
from spark_dl_ml._network.pickling import Pickled, Pickler

# What `preprocess` returns in one of these types, it probably chose them.
_CHOSEN_TYPES = ("bool", "uint8", "int8", "int16", "int32")


@dataclass(frozen=True)
class Features:
    entries: tuple[tuple[Column, ...], ...]
    shapes: Sequence[Shape | None] | None
    types: Sequence[str | None] | None
    preprocess: Preprocess | None = None
    """If there is one, `shapes` and `types` describe what it returns."""
    keeps_order: bool = False
    """Whether they are those of a stored model that was trained by position, whatever the names."""

    def __post_init__(self) -> None:
        for shape in self.shapes or ():
            limits.check_values("inputShapes", shape or ())
        if self.preprocess:
            return
        for param, given in (("inputShapes", self.shapes), ("inputTypes", self.types)):
            if given is not None and len(given) != len(self.entries):
                raise ConfigError(
                    f"{param} has {len(given)} entries, but the features make "
                    f"{len(self.entries)} inputs. Give one entry for each input."
                )

    @classmethod
    def of(
        cls,
        entries: tuple[tuple[Column, ...], ...],
        shapes: Sequence[Sequence[int] | None] | None,
        types: Sequence[str | None] | None,
        preprocess: Preprocess | None = None,
    ) -> "Features":
        """Resolve the Params. One shape or type for several entries makes them one input."""
        if {len(given) for given in (shapes, types) if given is not None} == {1}:
            entries = (tuple(chain(*entries)),)
        tuples = [None if shape is None else tuple(shape) for shape in shapes or ()]
        return cls(entries, tuples or None, types, preprocess)

    @classmethod
    def encoded(
        cls, encoder: Any, columns: Sequence[Column], names: Sequence[str], shapes: Any, types: Any
    ) -> "Features":
        """Make the features of an `EncodeTable`, which gets the columns under these names."""
        load, entries = Pickled(Pickler.dumps(encoder, "preprocess")), tuple(zip(names))
        preprocess = Preprocess(load, tuple(columns), tuple(names), entries)
        return cls.of(tuple(zip(columns)), shapes, types, preprocess)

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(chain(*self.entries))

    @property
    def can_join(self) -> bool:
        described = self.shapes or self.types or self.columns[0].kind == "made"
        return len(self.entries) > 1 and not described

    def joined(self) -> "Features":
        return replace(self, entries=(self.columns,))

    def preprocessed(self, sample: Arrays) -> tuple["Features", Arrays]:
        """Run `preprocess`. Returns its results as features, and the sample with them added."""
        if self.preprocess is None:
            return self, sample
        columns, made = self.preprocess.try_out(sample)
        return self.made_of(columns), sample | made

    def made_of(self, columns: Sequence[Column]) -> "Features":
        """Take these results of `preprocess` as the features."""
        step_keys = self.preprocess.step_keys if self.preprocess else ()
        undescribed = [None] * sum(each.keyword in step_keys for each in columns)
        columns = sorted(columns, key=lambda each: each.keyword in step_keys)
        return Features(
            tuple((each,) for each in columns),
            self.shapes and [*self.shapes, *undescribed],
            self.types and [*self.types, *undescribed],
        )

    def step_groupings(self, framework: Framework, network: Any) -> list["Features"]:
        """List the groupings in which a step may take the columns: as they are named, or joined."""
        listed = self
        if any(each.name for each in framework.declared_inputs(network, len(self.entries))):
            with suppress(ConfigError):
                listed = self.fitted_to(framework, network)
        return [listed, self.joined()] if self.can_join else [listed]

    def varies(self, index: int) -> bool:
        """Whether each batch of this input keeps the shape that `preprocess` gave it."""
        given = self.shapes[index] if self.shapes else None
        return self.entries[index][0].kind == "made" and given is None

    def declared(self, framework: Framework, network: Any) -> list[DeclaredInput]:
        declared = framework.declared_inputs(network, len(self.entries))
        if self.columns[0].keyword is None:
            return declared if len(declared) == len(self.entries) else []
        by_name = {each.name: each for each in declared}
        return [by_name.get(column.keyword, DeclaredInput()) for column in self.columns]

    def fitted_to(self, framework: Framework, network: Any) -> "Features":
        """Group and order the columns as the network's inputs, by name where those have one."""
        if self.preprocess or self.columns[0].keyword:
            return self
        single = len(self.columns) == len(self.entries)
        if single and framework.takes_by_name(network, [each.name for each in self.columns]):
            return replace(self, entries=tuple((replace(c, keyword=c.name),) for c in self.columns))
        grouped = self._grouped_for(framework.input_counts(network))
        names = [each.name for each in framework.declared_inputs(network, len(grouped.entries))]
        return grouped._ordered(names) if any(names) else grouped.by_parameters(framework, network)

    def by_parameters(self, framework: Framework, network: Any) -> "Features":
        """Move each column that has the name of one of the network's parameters to that place."""
        names, count = framework.parameter_names(network), len(self.entries)
        if self.keeps_order or count not in framework.input_counts(network):
            return self
        for column, *joined in self.entries:
            if column.name in names[count:] and not joined and not column.keyword:
                raise ConfigError(
                    f"Column {column.name!r} has the name of an optional parameter of the model. "
                    f"Name the other columns for theirs too, out of {names}, or rename it."
                )
        return self._ordered([*names, *[None] * count][:count])

    def check_order(self, framework: Framework, network: Any, between: str) -> None:
        """Refuse another order than the names ask for, where the user's code stands `between`."""
        named = self.by_parameters(framework, network)
        if named.entries != self.entries:
            raise ConfigError(
                f"{between} takes the columns in the order of featuresCols, but the model has "
                f"their names in the order {[each.name for each in named.columns]}. List them so."
            )

    def check_preprocessed_order(
        self, framework: Framework, network: Any, made: Sequence[Column]
    ) -> None:
        """Check the order, if `preprocess` has `made` one input without a name of each entry."""
        by_column = self.preprocess and isinstance(self.preprocess.load(), Mapping)
        if by_column and len(made) == len(self.entries) and not made[0].keyword:
            Features(self.entries, None, None, None, self.keeps_order).check_order(
                framework, network, "preprocess"
            )

    def _ordered(self, names: Sequence[str | None]) -> "Features":
        """Give each name the column that has it. The other columns take the rest in order."""
        by_name = {entry[0].name: i for i, entry in enumerate(self.entries) if len(entry) == 1}
        matched = [by_name.pop(name, None) if name else None for name in names]
        rest = (index for index in range(len(names)) if index not in matched)
        order = [next(rest) if index is None else index for index in matched]
        return replace(
            self,
            entries=tuple(self.entries[index] for index in order),
            shapes=self.shapes and [self.shapes[index] for index in order],
            types=self.types and [self.types[index] for index in order],
        )

    def _grouped_for(self, counts: range) -> "Features":
        if len(self.entries) in counts:
            return self
        if 1 in counts and self.can_join:
            return self.joined()
        takes = f"{counts.start}" if len(counts) == 1 else f"at least {counts.start}"
        if len(counts) > 1 and len(self.entries) >= counts.stop:
            takes = f"at most {counts.stop - 1}"
        remedy = "Give featuresCols one entry for each input; an inner list is joined into one."
        if self.columns[0].kind == "made":
            remedy = "Have preprocess return a tuple with one array for each input."
        raise ConfigError(
            f"The model takes {takes} inputs, but the features make {len(self.entries)}. {remedy}"
        )

    def input_shapes(self, shapes: Shapes, declared: Sequence[DeclaredInput] = ()) -> list[Shape]:
        result = []
        for index, columns in enumerate(self.entries):
            shape = self.shapes[index] if self.shapes else None
            if self.varies(index):
                shape = shapes[columns[0].key]
            elif shape is None and declared:
                shape = declared[index].shape
            if shape is not None:
                check_size(columns, shapes, shape)
            result.append(natural_shape(columns, shapes) if shape is None else shape)
        return result

    def input_types(
        self, float_type: str, declared: Sequence[DeclaredInput] = ()
    ) -> list[list[str]]:
        """List for each input the types to try."""
        result = []
        for index, columns in enumerate(self.entries):
            dtype = self.types[index] if self.types else None
            if dtype is None and declared:
                dtype = declared[index].dtype
            if dtype is None and columns[0].is_text:
                dtype = "string"
            check_text(columns, dtype)
            whole = ["int64"] if all(column.is_integer for column in columns) else []
            if columns[0].kind == "made" and columns[0].dtype in _CHOSEN_TYPES:
                whole.insert(0, columns[0].dtype)
            result.append([dtype] if dtype else [*whole, float_type])
        return result


def narrow(column: Column, needed: str) -> Column:
    """Let doubles travel as float32, at half the cost, unless doubles or integers are needed."""
    if column.dtype == "float64" and "float" in needed and needed != "float64":
        return replace(column, dtype="float32")
    return column


def narrow_features(
    features: Features, float_type: str, declared: Sequence[DeclaredInput] = ()
) -> Features:
    if features.preprocess:
        return features
    needs = [options[-1] for options in features.input_types(float_type, declared)]
    pairs = zip(features.entries, needs, strict=True)
    entries = tuple(tuple(narrow(column, need) for column in entry) for entry, need in pairs)
    return replace(features, entries=entries)
