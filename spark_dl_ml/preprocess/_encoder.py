"""Texts and words as padded rows of tokens, in memory that does not grow with a text's length."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import DataError, InvalidRow, InvalidRows, suggest

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

IGNORED = -100
"""The label that Hugging Face's losses leave out."""


_NO_TOKEN, _NO_WORD = -1, -2
_MOST_CHARACTERS = 1 << 20
_CHARACTERS_PER_TOKEN = 8  # More than most texts have, so that one try is usually enough.
_SPARE_TOKENS = 128  # A cut in a text changes the tokens near it, which must not be among the kept.


@dataclass(frozen=True, kw_only=True)
class Encoder:
    definition: str
    """A `tokenizers.Tokenizer` as JSON."""
    length: int
    cuts: bool = True
    """Whether a longer text is cut. Otherwise it is invalid."""
    cut_side: str
    pad_side: str
    pad_id: int
    pad_type_id: int
    pads_to_length: bool
    start: str | None
    """The special token that the tokenizer puts before a text, unless the text has it."""
    adds_special_tokens: bool = True
    plain_token: int | None = None
    """A special token that is read as ordinary text where a text holds it."""
    prompt: str = ""
    lower_case: bool = False
    fills_empty: bool = False
    """Whether a text of no tokens gets one of padding, for a network that must read something."""

    @property
    def tokenizer(self) -> Any:
        return _load(self.definition)[0]

    def encode(self, columns: Sequence[Sequence[str]]) -> list[Any]:
        """Encode one column of texts, or two as pairs."""
        if self.prompt or self.lower_case:
            columns = [list(map(self._as_the_model_wants, columns[0])), *columns[1:]]
        texts = [list(map(self.shortened, column)) for column in columns]
        if self.plain_token is not None:
            token = self.tokenizer.id_to_token(self.plain_token)
            texts = [[text.replace(token, as_plain(token)) for text in each] for each in texts]
        rows = texts[0] if len(texts) == 1 else list(zip(*texts, strict=True))
        tokenizer = _cutting_at(self.definition, self.length + (not self.cuts))
        encoded = tokenizer.encode_batch(rows, add_special_tokens=self.adds_special_tokens)
        if self.start and len(texts) == 1:
            for row, text in enumerate(columns[0]):
                if text.startswith(self.start):  # A chat template has written the special tokens.
                    encoded[row] = tokenizer.encode(rows[row], add_special_tokens=False)
        if not self.cuts and any(too_long := [len(each) > self.length for each in encoded]):
            raise InvalidRows(self._too_long(), too_long)
        return encoded

    def padded(self, encoded: list[Any], name: str, filler: int | None = None) -> np.ndarray:
        """Make one of the `FIELDS` an array. `filler` replaces its usual padding."""
        usual = {"input_ids": self.pad_id, "token_type_ids": self.pad_type_id}.get(name, 0)
        width = self.length if self.pads_to_length else max([1, *map(len, encoded)])
        result = np.full((len(encoded), width), usual if filler is None else filler, np.int64)
        for row, encoding in zip(result, encoded, strict=True):
            first = 0 if self.pad_side == "right" else width - len(encoding)
            row[first : first + len(encoding)] = getattr(encoding, FIELDS[name])
        if self.fills_empty and name == "attention_mask":
            result[:, 0] = 1
        return result

    def shortened(self, text: str) -> str:
        """Return enough of a text to give the same tokens. A tokenizer would read all of it."""
        enough = self.length + _SPARE_TOKENS
        size = min(enough * _CHARACTERS_PER_TOKEN, _MOST_CHARACTERS)
        while len(text) > size:
            part = text[:size] if self.cut_side == "right" else text[-size:]
            if len(_cutting_at(self.definition, enough).encode(part)) == enough:
                if not self.cuts:
                    raise InvalidRow(self._too_long())
                return part
            if size == _MOST_CHARACTERS:
                raise InvalidRow(
                    f"Tokenize reads at most {size:,} characters of a text, and those of a longer "
                    f"one do not fill its {self.length} tokens. Shorten the text."
                )
            size = min(4 * size, _MOST_CHARACTERS)
        return text

    def _as_the_model_wants(self, text: str) -> str:
        return (self.prompt + text).lower() if self.lower_case else self.prompt + text

    def _too_long(self) -> str:
        return (
            f"A text has more than {self.length} tokens. Shorten it. If you pass a Tokenize, its "
            "maxLength cuts texts instead."
        )


@lru_cache(maxsize=8)
def encoder_of(definition: str, has_chat_template: bool) -> Encoder:
    """Return the encoder with the tokenizer's own settings."""
    tokenizer, padding = _load(definition)
    sample = tokenizer.encode(padding["pad_token"])
    added = sample.special_tokens_mask
    # To a tokenizer such as RoBERTa's, which marks both ends, "<s>" in a text is no template.
    may_be_templated = added[:1] == [1] and (has_chat_template or added[-1] == 0)
    return Encoder(
        definition=definition,
        length=tokenizer.truncation["max_length"],
        cut_side=tokenizer.truncation["direction"],
        pad_side=padding["direction"],
        pad_id=padding["pad_id"],
        pad_type_id=padding["pad_type_id"],
        pads_to_length=bool(padding["length"]),
        start=sample.tokens[0] if may_be_templated else None,
    )


def as_plain(token: str) -> str:
    """Put a word joiner into a special token, so that a tokenizer takes it for text."""
    return f"{token[0]}\u2060{token[1:]}"


def parse(definition: str) -> Any:
    require("tokenizers", "Tokenize")
    from tokenizers import Tokenizer

    return Tokenizer.from_str(definition)


@lru_cache(maxsize=4)
def _load(definition: str) -> tuple[Any, dict[str, Any]]:
    """Return the tokenizer without its padding, which takes ten times an array's memory."""
    tokenizer = parse(definition)
    padding = tokenizer.padding
    tokenizer.no_padding()
    return tokenizer, padding


@lru_cache(maxsize=4)
def _cutting_at(definition: str, length: int) -> Any:
    """Threads share a tokenizer, so each length has its own."""
    if (tokenizer := _load(definition)[0]).truncation["max_length"] != length:
        tokenizer = _load.__wrapped__(definition)[0]
        tokenizer.enable_truncation(length, direction=tokenizer.truncation["direction"])
    return tokenizer


def word_starts(encoder: Encoder, encoded: list[Any], rows: Sequence[Sequence[str]]) -> np.ndarray:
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


def label_tokens(
    starts: np.ndarray, rows: Sequence[Any], names: list[str] | None, length: int
) -> np.ndarray:
    """Put each word's tag at its first token, and `IGNORED` at all others."""
    counts = (starts != _NO_WORD).sum(1)
    unequal = [isinstance(row, str) or len(row) != n for row, n in zip(rows, counts, strict=True)]
    if any(unequal):
        row = unequal.index(True)
        raise InvalidRows(
            f"A row has {counts[row]} words, but the tags {rows[row]!r:.80}.", unequal
        )
    result = np.full((len(rows), length), IGNORED)
    numbers = {name: number for number, name in enumerate(names or ())}
    for own, places, row in zip(result, starts, rows, strict=True):
        for place, tag in zip(places, row, strict=False):
            if isinstance(tag, str) and tag not in numbers:
                advice = suggest(tag, numbers) if names else "Give it tags, a list of their names."
                raise DataError(f"Tokenize does not know the tag {tag!r}. {advice}")
            if place >= 0:
                own[place] = numbers.get(tag, tag)
    return result


def tag_words(
    starts: list[list[int]], by_token: list[list[int]], names: list[str] | None
) -> list[Any]:
    """Give each word the tag of its first token, or None if it was cut off."""

    def tag(number: int) -> Any:
        return names[number] if names else number

    return [
        [None if place == _NO_TOKEN else tag(row[place]) for place in places if place != _NO_WORD]
        for places, row in zip(starts, by_token, strict=True)
    ]
