"""Text as the keyword inputs of a Hugging Face model, and its outputs as text."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from os import PathLike
from typing import Any

import numpy as np

from spark_dl_ml._data.preprocessor import Preprocessor
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._network.targets import MADE_LABELS
from spark_dl_ml.preprocess import _words
from spark_dl_ml.preprocess._cells import Cells

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_LONGEST = 1 << 20  # Beyond this, a tokenizer's own limit only says that it has none.
_WORD_STARTS = "word_starts"
_MASK = "attention_mask"


class Tokenize(Preprocessor):
    """Turns a column of text, or two as pairs, into a Hugging Face model's keyword inputs.

    `tokenizer` is a Hugging Face tokenizer, or its name or folder. It is copied into this object,
    so workers and saved models need the `tokenizers` package and no hub. Texts are cut at
    `maxLength` tokens, by default the model's limit, and padded to the longest in the batch, or
    with `padToMaxLength` to `maxLength`. A text may also be an array of words.

    With `labels` it also makes the labels for `loss="model"`. That is "causal" for the text
    itself, or the name of a column: of target texts, or of a tag for each word. `tags` lists the
    tags' names in the order of the model's outputs.

    >>> net.setParams(featuresCol="text", preprocess=Tokenize(name, maxLength=128))
    >>> net.setParams(loss="model", preprocess=Tokenize(name, labels="summary"))
    """

    __module__ = "spark_dl_ml.preprocess"

    threadSafe = True

    # For one that was saved without them.
    labels: str | None = None
    tags: list[str] | None = None

    def __init__(
        self,
        tokenizer: Any,
        maxLength: int | None = None,
        padToMaxLength: bool = False,
        labels: str | None = None,
        tags: Sequence[str] | None = None,
    ) -> None:
        if maxLength is not None and (not isinstance(maxLength, int) or maxLength < 1):
            raise ConfigError(f"maxLength must be a positive whole number, not {maxLength!r}.")
        if not isinstance(labels, str | None):
            raise ConfigError(f"labels must be 'causal' or a column's name, not {labels!r}.")
        if tags is not None and labels in (None, "causal"):
            raise ConfigError("tags names the tags in a column, so labels must name that column.")
        tokenizer = _fast(tokenizer)
        pad = tokenizer.pad_token or tokenizer.eos_token  # It is masked, and has no label.
        if pad is None:
            raise ConfigError("The tokenizer cannot pad. Set its pad_token.")
        length = maxLength or tokenizer.model_max_length
        if padToMaxLength and length > _LONGEST:
            raise ConfigError("padToMaxLength needs maxLength, as this tokenizer has no limit.")
        own = _load.__wrapped__(tokenizer.backend_tokenizer.to_str())
        own.enable_truncation(min(length, _LONGEST), direction=tokenizer.truncation_side)
        own.enable_padding(
            direction="right" if labels else tokenizer.padding_side,
            pad_id=tokenizer.convert_tokens_to_ids(pad),
            pad_type_id=tokenizer.pad_token_type_id,
            pad_token=pad,
            length=length if padToMaxLength else None,
        )
        self.definition: str = own.to_str()
        self.names = [name for name in _FIELDS if name in tokenizer.model_input_names]
        if labels:
            self.labels, self.tags = labels, None if tags is None else list(tags)
        if self.labelCols and tokenizer(text_target="a").input_ids != tokenizer("a").input_ids:
            raise ConfigError(
                "This tokenizer encodes a target unlike a source, which Tokenize cannot. Call it "
                "with text_target in a preprocess of your own."
            )

    @property
    def labelCols(self) -> list[str]:  # type: ignore[override]
        """The column that it gets in `fit` alone, if any."""
        return [self.labels] if self.labels and self.labels != "causal" else []

    @property
    def makesLabels(self) -> bool:  # type: ignore[override]
        return bool(self.labels)

    @property
    def stepResults(self) -> list[str]:  # type: ignore[override]
        return [_WORD_STARTS] if self.labelCols else []

    @property
    def paddedResults(self) -> list[str]:  # type: ignore[override]
        padding = _load(self.definition).padding
        if padding["length"] or padding["direction"] != "right" or _MASK not in self.names:
            return []
        return sorted(self.names, key=_MASK.__eq__)

    def __call__(self, columns: Cells) -> dict[str, np.ndarray]:
        given = dict(columns) if isinstance(columns, Mapping) else {"": columns}
        target = given.pop(self.labelCols[0], None) if self.labelCols else None
        if len(given) > 2:
            raise ConfigError(f"Tokenize takes one column or two, but got {list(given)}.")
        encoded, are_words = self._encode(list(given.values()))
        result = {name: _field(encoded, name) for name in self.names}
        if self.labels == "causal":
            return result | {MADE_LABELS: _unless_padding(encoded)}
        if self.labels and are_words:
            starts = _words.starts(encoded, *given.values())
            if target is None:
                return result | {_WORD_STARTS: starts}
            return result | {MADE_LABELS: _words.labels(starts, target, self.tags, len(encoded[0]))}
        if target is None:
            return result
        return result | {MADE_LABELS: _unless_padding(self._encode([target])[0])}

    def tagWords(self, model: Any, batch: Mapping[str, Any]) -> list[list[Any]]:
        """A `predictStep` that gives each word the likeliest tag of its first token.

        Tags are names if `tags` was given, and else numbers. A word that was cut off gets None.
        """
        if _WORD_STARTS not in batch:
            raise ConfigError("tagWords needs arrays of words, and a Tokenize with their labels.")
        logits = model(**{name: batch[name] for name in self.names}).logits
        return _words.tags(batch[_WORD_STARTS].tolist(), logits.argmax(-1).tolist(), self.tags)

    def generate(
        self, model: Any, batch: Mapping[str, Any], seed: int = 0, **options: Any
    ) -> list[str]:
        """A `predictStep` that writes a text for each row. `options` go to `model.generate`."""
        from spark_dl_ml._torch.generation import generate

        tokenizer = _load(self.definition)
        written = generate(model, batch, tokenizer.padding["pad_id"], seed, options)
        return tokenizer.decode_batch(written, skip_special_tokens=True)

    def __repr__(self) -> str:
        return f"Tokenize({', '.join(self.names + [MADE_LABELS] * bool(self.labels))})"

    def checkNetwork(self, network: Any) -> None:
        """Refuse a causal model for labels from another column, which it takes for the text's."""
        writes = hasattr(network, "can_generate") and network.can_generate()
        if self.labelCols and writes and not network.config.is_encoder_decoder:
            raise ConfigError(
                f"Tokenize makes labels from column {self.labels!r}, but a causal model predicts "
                "its own input. Join the prompt and the answer in one column, and set "
                "labels='causal'."
            )

    def _encode(self, texts: list[Sequence[Any]]) -> tuple[list[Any], bool]:
        """Return the encodings, and whether the texts are split into words already."""
        are_words = len(texts) == 1 and all(isinstance(cell, list) for cell in texts[0])
        cells = (cell for column in texts for cell in column)
        for cell in chain.from_iterable(cells) if are_words else cells:
            if not isinstance(cell, str):
                raise DataError(
                    f"Tokenize takes strings, not {type(cell).__name__}. Cast the column."
                )
        rows = list(texts[0] if len(texts) == 1 else zip(*texts, strict=True))
        return _load(self.definition).encode_batch(rows, is_pretokenized=are_words), are_words


def _fast(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | PathLike):
        require("transformers", "Loading a tokenizer by name")
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"Tokenize takes one of Hugging Face's fast tokenizers, not a "
            f"{type(tokenizer).__name__}. Load it with AutoTokenizer."
        )
    return tokenizer


def _field(encoded: list[Any], name: str) -> np.ndarray:
    values = np.array([getattr(each, _FIELDS[name]) for each in encoded], np.int64)
    return values if values.size else np.zeros((len(values), 1), np.int64)  # All are empty.


def _unless_padding(encoded: list[Any]) -> np.ndarray:
    return np.where(_field(encoded, "attention_mask"), _field(encoded, "input_ids"), _words.IGNORED)


@lru_cache(maxsize=4)
def _load(definition: str) -> Any:
    require("tokenizers", "Tokenize")
    from tokenizers import Tokenizer

    return Tokenizer.from_str(definition)
