"""Moves tags between words and tokens. A word's tag stands at its first token."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spark_dl_ml._errors import DataError, InvalidRows, suggest
from spark_dl_ml.preprocess._encoder import Encoder

IGNORED = -100
"""The label that Hugging Face's losses leave out."""

_NO_TOKEN, _NO_WORD = -1, -2


def starts(encoder: Encoder, encoded: list[Any], rows: Sequence[Sequence[str]]) -> np.ndarray:
    """Return for each word the place of its first token, where spaces have joined the words."""
    result = np.full((len(rows), max(1, *map(len, rows))), _NO_WORD)
    for own, encoding, words in zip(result, encoded, rows, strict=True):
        own[: len(words)] = _NO_TOKEN
        ends = np.cumsum([len(word) + 1 for word in words]) - 1
        if encoder.cut_side == "left":  # Offsets count from the start of what the tokenizer got.
            ends -= len(sentence := " ".join(words)) - len(encoder.shortened(sentence))
        places = np.flatnonzero(np.equal(encoding.special_tokens_mask, 0))
        owners = np.searchsorted(ends, [end for _, end in encoding.offsets])[places]
        found, first = np.unique(owners, return_index=True)
        own[found] = places[first]
    return result


def labels(
    starts: np.ndarray, rows: Sequence[Any], names: list[str] | None, length: int
) -> np.ndarray:
    counts = (starts != _NO_WORD).sum(1)
    unequal = [isinstance(row, str) or len(row) != n for row, n in zip(rows, counts, strict=True)]
    if any(unequal):
        row = unequal.index(True)
        raise InvalidRows(
            f"A row has {counts[row]} words, but the tags {rows[row]!r:.80}.", unequal
        )
    result, numbers = (
        np.full((len(rows), length), IGNORED),
        {n: i for i, n in enumerate(names or ())},
    )
    for own, places, row in zip(result, starts, rows, strict=True):
        for place, tag in zip(places, row, strict=False):
            if isinstance(tag, str) and tag not in numbers:
                advice = suggest(tag, numbers) if names else "Give it tags, a list of their names."
                raise DataError(f"Tokenize does not know the tag {tag!r}. {advice}")
            if place >= 0:
                own[place] = numbers.get(tag, tag)
    return result


def tags(starts: list[list[int]], by_token: list[list[int]], names: list[str] | None) -> list[Any]:
    def tag(number: int) -> Any:
        return names[number] if names else number

    return [
        [None if place == _NO_TOKEN else tag(row[place]) for place in places if place != _NO_WORD]
        for places, row in zip(starts, by_token, strict=True)
    ]
