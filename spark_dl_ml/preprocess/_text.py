"""Text as the keyword inputs of a Hugging Face model."""

from collections.abc import Mapping
from functools import lru_cache
from os import PathLike
from typing import Any

import numpy as np

from spark_dl_ml._errors import ConfigError, DataError, require
from spark_dl_ml.preprocess._cells import Cells

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_LONGEST = 1 << 20  # Beyond this, a tokenizer's own limit only says that it has none.


class Tokenize:
    """Turns a column of text, or two as pairs, into a Hugging Face model's keyword inputs.

    `tokenizer` is a Hugging Face tokenizer, or its name or folder. It is copied into this object,
    so workers and saved models need the `tokenizers` package and no hub. Texts are cut at
    `maxLength` tokens, by default the model's limit, and padded to the longest in the batch, or
    with `padToMaxLength` to `maxLength`.

    >>> net.setParams(featuresCol="text", preprocess=Tokenize(name, maxLength=128))
    """

    __module__ = "spark_dl_ml.preprocess"

    def __init__(
        self, tokenizer: Any, maxLength: int | None = None, padToMaxLength: bool = False
    ) -> None:
        if maxLength is not None and (not isinstance(maxLength, int) or maxLength < 1):
            raise ConfigError(f"maxLength must be a positive whole number, not {maxLength!r}.")
        if isinstance(tokenizer, str | PathLike):
            require("transformers", "Loading a tokenizer by name")
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ConfigError(
                f"Tokenize takes one of Hugging Face's fast tokenizers, not a "
                f"{type(tokenizer).__name__}. Load it with AutoTokenizer."
            )
        if tokenizer.pad_token_id is None:
            raise ConfigError("The tokenizer cannot pad. Set its pad_token, as to its eos_token.")
        length = maxLength or tokenizer.model_max_length
        if padToMaxLength and length > _LONGEST:
            raise ConfigError("padToMaxLength needs maxLength, as this tokenizer has no limit.")
        own = _load.__wrapped__(tokenizer.backend_tokenizer.to_str())
        own.enable_truncation(min(length, _LONGEST), direction=tokenizer.truncation_side)
        own.enable_padding(
            direction=tokenizer.padding_side,
            pad_id=tokenizer.pad_token_id,
            pad_type_id=tokenizer.pad_token_type_id,
            pad_token=tokenizer.pad_token,
            length=length if padToMaxLength else None,
        )
        self.definition: str = own.to_str()
        self.names = [name for name in _FIELDS if name in tokenizer.model_input_names]

    def __call__(self, columns: Cells) -> dict[str, np.ndarray]:
        texts = list(columns.values()) if isinstance(columns, Mapping) else [columns]
        if len(texts) > 2:
            raise ConfigError(f"Tokenize takes one column or two, but got {list(columns)}.")
        for cell in (cell for column in texts for cell in column if not isinstance(cell, str)):
            raise DataError(f"Tokenize takes strings, not {type(cell).__name__}. Cast the column.")
        rows = list(texts[0] if len(texts) == 1 else zip(*texts, strict=True))
        encoded = _load(self.definition).encode_batch(rows)
        return {
            name: np.array([getattr(each, _FIELDS[name]) for each in encoded], np.int64)
            for name in self.names
        }

    def __repr__(self) -> str:
        return f"Tokenize({', '.join(self.names)})"


@lru_cache(maxsize=4)
def _load(definition: str) -> Any:
    require("tokenizers", "Tokenize")
    from tokenizers import Tokenizer

    return Tokenizer.from_str(definition)
