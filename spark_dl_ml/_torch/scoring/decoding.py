"""Logits processors that treat each row by itself: one for a grammar, and one for sampling.

Both work only on the `rows` of `active`, which are those that have not ended.
"""

import json
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from spark_dl_ml._errors import ConfigError

# For each setting: its processor, in the order of `generate`, and the value that turns it off.
SAMPLING: dict[str, tuple[str, Any]] = {
    "temperature": ("TemperatureLogitsWarper", 1),
    "top_h": ("TopHLogitsWarper", None),
    "top_k": ("TopKLogitsWarper", 0),
    "top_p": ("TopPLogitsWarper", 1),
    "min_p": ("MinPLogitsWarper", None),
    "typical_p": ("TypicalLogitsWarper", 1),
    "epsilon_cutoff": ("EpsilonLogitsWarper", 0),
    "eta_cutoff": ("EtaLogitsWarper", 0),
}
_USUAL_TOP_K = 50
# The rounds of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers.
_ROUNDS = ((30, -4658895280553007687), (27, -7723592293110705685), (31, 1))
_GAMMA = -7046029254386353131


class Sampler:
    """Adds Gumbel noise, so that the highest score is a draw from the scores' softmax.

    The noise follows from a row's seed, the step and the token, whatever the batch or the device.
    """

    def __init__(self, settings: dict[str, Any], seeds: list[int], active: Any) -> None:
        settings = {"top_k": _USUAL_TOP_K} | {k: v for k, v in settings.items() if v is not None}
        self._warpers = [
            getattr(transformers, cls)(value if name == "top_k" else float(value))
            for name, (cls, off) in SAMPLING.items()
            if (value := settings.get(name, off)) != off
        ]
        self._seeds = _mixed(active.rows.new_tensor([seed % 2**63 for seed in seeds]))
        self._active, self._step = active, 0

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        rows, self._step = self._active.rows, self._step + 1
        warped = scores[rows]
        for warper in self._warpers:
            warped = warper(tokens[rows], warped)
        row, token = warped.isfinite().nonzero(as_tuple=True)
        bits = _mixed(self._seeds[rows[row]] + (self._step * scores.shape[1] + token) * _GAMMA)
        uniform = ((bits & (2**52 - 1)).double() + 0.5) / 2**52
        warped[row, token] -= uniform.log().neg().log().to(warped.dtype)
        return scores.index_copy(0, rows, warped)


def _mixed(bits: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    return bits


class Constraint:
    """Rules out the tokens that a grammar of llguidance's does not allow next."""

    def __init__(self, grammar: str, tokenizer: Any, ends: list[int], active: Any) -> None:
        self._grammar, self._tokenizer, self._ends, self._active = grammar, tokenizer, ends, active
        self._matchers: list[Any] = []

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        rows, width, last = self._active.rows.tolist(), scores.shape[1], tokens[:, -1].tolist()
        for row in rows if self._matchers else ():
            self._matchers[row].consume_token(last[row])
        if not self._matchers:
            start = _matcher(self._grammar, self._tokenizer, tuple(self._ends), width)
            self._matchers = [start.deep_copy() for _ in last]
        masks = [np.frombuffer(self._matchers[row].compute_bitmask(), np.uint8) for row in rows]
        is_ruled_out = np.unpackbits(~np.stack(masks), 1, width, "little").view(bool)
        allowed = scores[rows].masked_fill(
            torch.from_numpy(is_ruled_out).to(scores.device), -np.inf
        )
        return scores.index_copy(0, self._active.rows, allowed)


@lru_cache(maxsize=4)
def _matcher(grammar: str, tokenizer: Any, ends: tuple[int, ...], width: int) -> Any:
    from llguidance import LLMatcher, LLTokenizer

    definition = json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}
    if (decoder := definition["decoder"] or {}).get("type") == "Metaspace":
        # llguidance knows SentencePiece's spaces only in this spelling.
        space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        definition["decoder"] = {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}
    size = max(width, tokenizer.get_vocab_size())
    vocabulary = LLTokenizer(json.dumps(definition), n_vocab=size, eos_token=list(ends) or None)
    if (matcher := LLMatcher(vocabulary, grammar, log_level=0)).is_error():
        raise ConfigError(f"outputSchema or choices is too complex. {matcher.get_error()[:200]}")
    return matcher
