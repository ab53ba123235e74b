"""The form of a language model's answer: its grammar for llguidance, and the values in it."""

import json
from collections.abc import Sequence
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._errors import ConfigError

_LARGEST = 2**53 - 1  # Bounds in a JSON schema are doubles.
# Unlike JSON's format "date", this has no year 0, and a 29th of February only in leap years.
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"^([1-9][0-9]{{3}}-({_DAY})|([1-9][0-9]{_FOURTH}|([2468][048]|[13579][26])00)-02-29)$"
# Free whitespace would let a model write nothing else until its tokens run out.
_SPACES = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def grammar(data_type: pa.DataType | None, choices: Sequence[str]) -> str | None:
    if data_type is None and not choices:
        return None
    body = " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)
    body = body or f"%json {json.dumps(_schema(data_type) | {'x-guidance': _SPACES})}"
    # Forcing would need the tokens of a part of a text, which not every tokenizer can give.
    return f'%llguidance {{"no_forcing": true}}\nstart: " "? answer\nanswer: {body}'


def read(text: str, data_type: pa.DataType | None, choices: Sequence[str]) -> Any:
    """Return the value of a whole answer, or raise a ValueError."""
    if choices:
        return choices[choices.index(text if text in choices else text.removeprefix(" "))]
    return text if data_type is None else _typed(json.loads(text), data_type)


def _schema(data_type: pa.DataType) -> dict[str, Any]:
    if pa.types.is_struct(data_type):
        fields = {field.name: _schema(field.type) for field in data_type}
        whole = {"required": list(fields), "additionalProperties": False}
        return {"type": "object", "properties": fields, **whole}
    if pa.types.is_list(data_type):
        return {"type": "array", "items": _schema(data_type.value_type)}
    if pa.types.is_integer(data_type):
        limits = np.iinfo(data_type.to_pandas_dtype())
        bounds = {"minimum": max(limits.min, -_LARGEST), "maximum": min(limits.max, _LARGEST)}
        return {"type": "integer", **bounds}
    simple: dict[Any, dict[str, Any]] = {
        pa.float32(): (number := {"type": "number", "minimum": -_LARGEST, "maximum": _LARGEST}),
        pa.float64(): number,
        pa.bool_(): {"type": "boolean"},
        pa.string(): {"type": "string"},
        pa.date32(): {"type": "string", "pattern": _DATE},
    }
    if data_type not in simple:
        raise ConfigError(f"outputSchema has {data_type}, which a model cannot write. Use string.")
    return simple[data_type]


def _typed(value: Any, data_type: pa.DataType) -> Any:
    if pa.types.is_struct(data_type):
        return {field.name: _typed(value[field.name], field.type) for field in data_type}
    if pa.types.is_list(data_type):
        return [_typed(each, data_type.value_type) for each in value]
    if pa.types.is_floating(data_type):
        return float(value)
    return date.fromisoformat(value) if pa.types.is_date(data_type) else value
