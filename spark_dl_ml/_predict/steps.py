"""`predictStep`: calls it, and checks what it returns against `outputSchema`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import is_list, list_array
from spark_dl_ml._data.columns import Arrays, Inputs, TensorSpec, assemble_inputs
from spark_dl_ml._errors import InvalidRow, InvalidRows, WrongResult, outline
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._network.heads import Head
from spark_dl_ml._network.inputs import match_step


@dataclass(frozen=True)
class PredictStep:
    content: bytes = field(repr=False)
    """The pickled function."""
    schema: str
    heads: tuple[Head, ...]

    @property
    def returns_numbers(self) -> bool:
        return any(numbers_in(pa.array([], head.data_type)) for head in self.heads)

    def predictor(
        self, framework: Framework, network: Any, precision: str
    ) -> Callable[[Inputs], dict[str, pa.Array]]:
        call = framework.step_predictor(network, precision, framework.unpickler.loads(self.content))

        def predict(inputs: Inputs) -> dict[str, pa.Array]:
            rows = len(next(iter(inputs.values() if isinstance(inputs, dict) else inputs)))
            try:
                return self._columns(call(inputs), rows)
            except InvalidRows as error:
                if error.others:
                    error.others = self._columns(error.others, rows - sum(error.invalid))
                raise

        return predict

    def match(
        self, framework: Framework, network: Any, features: Features, sample: Arrays
    ) -> tuple[TensorSpec, ...]:
        """Find the form in which it takes the inputs, with a sample batch."""
        predict = self.predictor(framework, network, "fp32")

        def attempt(specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
            # Text has only one form, and a step that takes it may run for long.
            if any(spec.dtype != "string" or not spec.varies for spec in specs):
                with suppress(InvalidRow):  # That is about the row, and not its form.
                    predict(assemble_inputs(specs, sample))
            return specs

        return match_step(framework, network, features, sample, attempt, "predictStep")

    def _columns(self, returned: Any, rows: int) -> dict[str, pa.Array]:
        keys = [head.key for head in self.heads]
        if isinstance(returned, Mapping):
            values = [returned[key] for key in keys] if set(returned) == set(keys) else []
        else:
            values = list(returned) if isinstance(returned, tuple) and len(keys) > 1 else [returned]
        problem = f"That takes {f'a dict of {keys}' if len(keys) > 1 else 'an array or a list'}"
        try:
            if len(values) == len(keys):
                pairs = zip(self.heads, values, strict=True)
                return {head.key: _typed(each, head.data_type, rows) for head, each in pairs}
        except (TypeError, ValueError, pa.ArrowException) as error:
            problem = str(error).rstrip(".")
        raise WrongResult(
            f"For {rows} rows predictStep returned {outline(returned)}, but outputSchema is "
            f"{self.schema!r}. {problem}. Change one of them."
        )


def without_tensors(
    value: Any, is_tensor: Callable[[Any], bool], to_numpy: Callable[[Any], Any]
) -> Any:
    """Turn the tensors in dicts, lists and tuples into arrays."""
    if isinstance(value, Mapping):
        return {key: without_tensors(each, is_tensor, to_numpy) for key, each in value.items()}
    if isinstance(value, list | tuple):
        entries = [without_tensors(each, is_tensor, to_numpy) for each in value]
        return entries if isinstance(value, list) else tuple(entries)
    return to_numpy(value) if is_tensor(value) else value


def numbers_in(output: np.ndarray | pa.Array) -> list[np.ndarray]:
    """List the numbers in an output, however deep in lists and structs, as flat arrays."""
    if not isinstance(output, pa.Array):
        return [np.ravel(output).astype(np.float64)]
    if is_list(output.type):
        return numbers_in(output.flatten())
    if pa.types.is_struct(output.type):
        return [each for member in output.flatten() for each in numbers_in(member)]
    return numbers_in(output.to_numpy(zero_copy_only=False)) if _is_number(output.type) else []


def _is_number(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type)


def _typed(values: Any, wanted: pa.DataType | None, rows: int) -> Any:
    is_arrow = isinstance(values, pa.Array)
    if wanted is None or (is_arrow and (len(values), values.type) == (rows, wanted)):
        return values
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    if not is_sequence or len(values) != rows:
        raise ValueError("It needs an entry for each row")
    if not is_list(wanted) and getattr(values, "shape", ()) == (rows, 1):
        values = values[:, 0]
    array = _to_arrow(values)
    if not _may_cast(array.type, wanted):
        raise TypeError(f"An entry is {array.type}, and not {wanted}")
    return array.cast(wanted, safe=not pa.types.is_floating(wanted))


def _to_arrow(values: Any) -> pa.Array:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        return pa.array([each.tolist() if hasattr(each, "tolist") else each for each in values])
    if values.ndim == 1:
        return pa.array(values.astype(np.float32) if values.dtype == np.float16 else values)
    flat = values.reshape(len(values) * values.shape[1], *values.shape[2:])
    return list_array(_to_arrow(flat), np.full(len(values), values.shape[1]))


def _may_cast(found: pa.DataType, wanted: pa.DataType) -> bool:
    """Whether a cast keeps the meaning. Arrow would also turn a number into text, or a flag."""
    if pa.types.is_null(found) or found == wanted:
        return True
    if is_list(found) and is_list(wanted):
        return _may_cast(found.value_type, wanted.value_type)
    if pa.types.is_struct(found) and pa.types.is_struct(wanted):
        same_names = [each.name for each in found] == [each.name for each in wanted]
        return same_names and all(_may_cast(each.type, wanted[each.name].type) for each in found)
    if pa.types.is_binary(found):  # TensorFlow's strings.
        return pa.types.is_string(wanted)
    return _is_number(found) and _is_number(wanted)
