"""A raw table's columns of text: which hold sentences, and how their words become numbers."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.table_formats import folded

_Cells = Sequence[str | None]

_CHARACTERS = 10_000
_MOST_TERMS = 30_000
_MOST_TERMS_IN_A_ROW = 512
_LONGEST_NULL = 8
# Where no space ends a word, each character is one, and pairs of them do the work. So is a symbol.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_ALONE = rf"([{_UNSPACED}\p{{So}}]\pM*)"
_NO_WORD = r"[^\pL\pM\pN\p{So}]+"
# A value of so few rows is learned badly as a category.
_RARE_ROWS, _LEAST_RARE_SHARE, _LEAST_RARE_VALUES = 5, 0.1, 20
_SENTENCE_WORDS = 3


def holds_sentences(cells: _Cells) -> bool:
    """Whether many cells are rare, and most of those have several words. Ids and codes have one."""
    counts = Counter(filter(None, cells))
    rare = [cell for cell, rows in counts.items() if rows <= _RARE_ROWS]
    if len(rare) < _LEAST_RARE_VALUES:
        return False
    spaced = pc.replace_substring_regex(pa.array(rare), f"([{_UNSPACED}]{{2}})", r" \1 ")
    parts = [set(re.split(r"[\s,;|]+", each)) for each in spaced.to_pylist()]
    # A word has a letter, and occurs in other cells too. The parts of a code do not.
    recurring = (part for part, n in Counter(chain(*parts)).items() if n > 1)
    words = set(filter(re.compile(r"[^\W\d]").search, recurring))
    is_common = sum(map(counts.__getitem__, rare)) >= _LEAST_RARE_SHARE * counts.total()
    return is_common and median(len(each & words) for each in parts) >= _SENTENCE_WORDS


def _terms(cells: _Cells) -> tuple[np.ndarray, np.ndarray]:
    """Hash the words, and the pairs of neighbours. Returns each one's row, and the hashes."""
    present = ["" if _is_null(cell) else str(cell)[:_CHARACTERS] for cell in cells]
    texts = pc.utf8_lower(pc.utf8_normalize(pa.array(present, pa.large_string()), "NFKC"))
    texts = pc.replace_substring_regex(texts, _NO_WORD, " ")
    split = pc.ascii_split_whitespace(pc.replace_substring_regex(texts, _ALONE, r" \1 "))
    words = split.flatten().dictionary_encode()
    distinct = [zlib.crc32(word.encode()) for word in words.dictionary.to_pylist()]
    hashes = np.array(distinct, np.uint32)[words.indices.to_numpy()]
    # A space at either end leaves an empty word, whose hash is 0.
    rows, hashes = pc.list_parent_indices(split).to_numpy()[hashes > 0], hashes[hashes > 0]
    are_neighbours = rows[:-1] == rows[1:]
    pairs = (hashes[:-1] * np.uint32(1_000_003) + hashes[1:])[are_neighbours]
    return np.concatenate([rows, rows[1:][are_neighbours]]), np.concatenate([hashes, pairs])


def _is_null(cell: str | None) -> bool:
    return cell is None or (len(cell) <= _LONGEST_NULL and folded(cell) is None)


def _once_each(rows: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop a term's repeats within a row, and sort by row and term."""
    return np.divmod(np.unique(rows << 32 | terms), 1 << 32)


@dataclass(frozen=True, kw_only=True)
class AsText:
    """Gives the indices of a cell's known terms, from 1 and the commonest first, and then zeros."""

    name: str
    type: str = "string"
    terms: list[int]
    """The hashes of the words and pairs that occur in several rows. No word itself is stored."""
    shares: list[float]
    """For each term, the share of the rows that have it."""
    width: int

    @classmethod
    def learn(cls, name: str, cells: _Cells) -> "AsText":
        rows, hashes = _once_each(*_terms(cells))
        terms, counts = np.unique(hashes, return_counts=True)
        kept = np.argsort(-counts, kind="stable")[: min(_MOST_TERMS, (counts > 1).sum())]
        return cls(
            name=name,
            terms=terms[kept].tolist(),
            shares=(counts[kept] / len(cells)).tolist(),
            width=min(2 * int(np.bincount(rows).max(initial=0)), _MOST_TERMS_IN_A_ROW),
        )

    def __call__(self, cells: _Cells) -> np.ndarray:
        rows, hashes = _terms(cells)
        indices = pc.index_in(hashes, self._known).fill_null(-1).to_numpy() + 1
        rows, indices = _once_each(rows[indices > 0], indices[indices > 0])
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        result, fits = np.zeros((len(cells), self.width), np.int32), places < self.width
        result[rows[fits], places[fits]] = indices[fits]
        return result

    def takes(self, kind: str) -> bool:
        return kind == "string"

    @cached_property
    def _known(self) -> pa.Array:
        return pa.array(self.terms, pa.uint32())
