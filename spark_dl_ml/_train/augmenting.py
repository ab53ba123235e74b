"""Calls `augment`, and checks that it returns the same rows in the same form."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from spark_dl_ml._data.collator import Batch, as_one_value
from spark_dl_ml._data.columns import Inputs, map_inputs
from spark_dl_ml._errors import ConfigError, outline, summarize


def augmented(
    function: Callable[[Any], Any], inputs: Inputs, cast: Callable[[Any, Any], Any]
) -> Inputs:
    """Return the augmented inputs. `cast(new, old)` gives a result the type of its input."""
    keys = list(inputs) if isinstance(inputs, dict) else None
    given = list(inputs.values()) if isinstance(inputs, dict) else inputs
    returned = function(as_one_value(inputs))
    values = []
    if isinstance(returned, Mapping):
        values = [returned.get(key) for key in keys or ()] if len(returned) == len(given) else []
    elif not keys:
        values = list(returned) if isinstance(returned, tuple | list) else [returned]
    rows = [tuple(getattr(each, "shape", ()))[:1] for each in values]
    if rows != [(len(given[0]),)] * len(given):
        raise ConfigError(
            f"augment got {outline(as_one_value(inputs))}, but returned "
            f"{outline(returned)}. Return the inputs in the same form, with the same rows."
        )
    results = list(map(cast, values, given))
    return dict(zip(keys, results, strict=True)) if keys else results


def try_augment(augment: Callable[[Inputs], Inputs], batch: Batch) -> None:
    try:
        augment(map_inputs(np.copy, batch.inputs))
    except ConfigError:
        raise
    except Exception as error:
        given = outline(as_one_value(batch.inputs))
        raise ConfigError(
            f"augment failed on a trial batch, {given}. {summarize(error)}"
        ) from error
