"""Generates tokens with a Hugging Face model, so that no row depends on the others in its batch.

The model's own `generate` runs the loop. This module forms its batches, and spares it the work for
a prefix that all rows share and for the rows that have ended.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache, wraps
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import transformers
from torch import Tensor
from transformers import Cache

from spark_dl_ml._errors import ConfigError, InvalidRows
from spark_dl_ml._network.hugging_face import positions, virtual_tokens
from spark_dl_ml._network.seeds import derive_seed
from spark_dl_ml._torch.scoring.decoding import SAMPLING, Constraint, Sampler

# With any other value, these would count a row's padding or see it as text.
_BLIND_TO_PADDING = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0),
}
# With these, `generate` keeps another cache than one entry for each row and token.
_OTHER_CACHES = ("cache_implementation", "guidance_scale", "prompt_lookup_num_tokens")
_MOST_ROWS = {"cpu": 128, "cuda": 1024}
_MOST_CPU_BYTES = 1 << 31
_LEAST_PREFIX = 8


class Written(NamedTuple):
    tokens: list[int]
    has_ended: bool
    """Whether the model or a stop string ended it, and not the limit on tokens."""


class Writer:
    """Writes with one model and its settings. It is greedy unless `options` say otherwise."""

    def __init__(
        self, model: Any, tokenizer: Any, pad: int, seed: int, options: dict[str, Any]
    ) -> None:
        options = {"do_sample": False, "num_beams": 1, "pad_token_id": pad} | _flattened(options)
        self._options: dict[str, Any] = options | {"return_dict_in_generate": False}
        self._settings = settings = model.generation_config.to_dict() | self._options
        if (settings.get("num_return_sequences") or 1) != 1:
            raise ConfigError("num_return_sequences must be 1, as each row gets one text.")
        if hasattr(model, "get_base_model") and not virtual_tokens(model):
            model = model.get_base_model()  # It has the adapters in its layers.
        self._model, self._tokenizer, self._seed = model, tokenizer, seed
        self._has_encoder, self._has_beams = (
            model.config.is_encoder_decoder,
            options["num_beams"] > 1,
        )
        self._ends = [
            each for each in np.ravel(settings.get("eos_token_id")).tolist() if each is not None
        ]
        self._stop: Any = None
        if strings := settings.get("stop_strings"):
            self._stop = _stop_at(tokenizer, tuple(np.ravel(strings).tolist()))
            self._options["stop_strings"] = None

    def write(
        self,
        prompts: list[list[int]],
        most_tokens: int | None = None,
        most_rows: int | None = None,
        grammar: str | None = None,
    ) -> list[Written]:
        """Refuse the prompts of more than `most_tokens`, or else give each its new tokens."""
        empty = [self._settings.get("bos_token_id") or self._options["pad_token_id"]]
        prompts = [prompt or empty for prompt in prompts]
        self._check_room(prompts, most_tokens)
        written: dict[int, Written] = {}
        for rows in self._batches(prompts, most_rows or _MOST_ROWS[self._model.device.type]):
            answers = self._write_batch([prompts[row] for row in rows], grammar)
            written.update(zip(rows, answers, strict=True))
        return [written[row] for row in range(len(prompts))]

    def _check_room(self, prompts: list[list[int]], most: int | None) -> None:
        new = 0 if self._has_encoder else self._options.get("max_new_tokens") or 0
        if (room := positions(self._model)) is not None:
            most = min(room - new, most or room)
        if most is not None and any(too_long := [len(prompt) > most for prompt in prompts]):
            beside = f" beside {new} new ones" if new else ""
            raise InvalidRows(
                f"A prompt has more than the {most} tokens that the model has room for{beside}. "
                f"Shorten it{', or lower maxNewTokens' if new else ''}.",
                too_long,
            )

    def _batches(self, prompts: list[list[int]], most_rows: int) -> Iterator[list[int]]:
        """Put prompts of like length together, as many as the device has memory for."""
        may_pad = _takes_padding(self._model) and all(
            self._settings.get(name) in (None, usual) for name, usual in _BLIND_TO_PADDING.items()
        )
        if self._has_beams and self._options["do_sample"]:
            most_rows = 1  # Beams draw from torch's own random numbers.
        longest_first = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        for _, alike in groupby(longest_first, lambda row: may_pad or len(prompts[row])):
            rows = list(alike)
            while rows:
                longest = len(prompts[rows[0]])
                size = max(1, min(most_rows, _free_bytes(self._model) // self._bytes_for(longest)))
                # Each row is padded to the longest, which must not cost more than its own tokens.
                new = self._options.get("max_new_tokens") or 0
                batch = [r for r in rows[:size] if longest - len(prompts[r]) <= new + longest // 4]
                yield batch
                rows = rows[len(batch) :]

    def _bytes_for(self, prompt: int) -> int:
        """Estimate a row's memory: its keys and values, one layer's activations, and its scores."""
        config = self._model.config.get_text_config(decoder=True)
        layers, width, heads = (
            getattr(config, name, None) or 32
            for name in ("num_hidden_layers", "hidden_size", "num_attention_heads")
        )
        cached = (
            2 * layers * width * (getattr(config, "num_key_value_heads", None) or heads) // heads
        )
        tokens = prompt + (self._options.get("max_new_tokens") or prompt)
        values = tokens * cached + prompt * (16 * width + heads * prompt) + 8 * config.vocab_size
        return 4 * values * self._options["num_beams"]

    def _write_batch(self, prompts: list[list[int]], grammar: str | None) -> list[Written]:
        model, options, device = self._model, dict(self._options), self._model.device
        ids, mask = self._padded(prompts)
        first = 1 if self._has_encoder else ids.shape[1]  # A decoder has a start token.
        seeds = [derive_seed(self._seed, *prompt) for prompt in prompts]
        criteria = [*(options.get("stopping_criteria") or ()), *filter(None, [self._stop])]
        if not self._has_beams:
            criteria.append(active := _ActiveRows(len(prompts), self._ends, self._stop, device))
            processors = [*(options.get("logits_processor") or ())]
            if grammar:
                processors.append(Constraint(grammar, self._tokenizer, self._ends, active))
            if options["do_sample"]:
                processors.append(Sampler(self._settings, seeds, active))
                options = {k: v for k, v in options.items() if k not in SAMPLING}
            options |= {"do_sample": False, "logits_processor": processors}
            if not virtual_tokens(model) and not any(map(self._settings.get, _OTHER_CACHES)):
                options |= self._shared_prefix(prompts, mask)
                model = active.alone_in(model)
        with torch.random.fork_rng(
            [device] * (device.type == "cuda"), enabled=options["do_sample"]
        ):
            if options["do_sample"]:  # A task that Spark runs again writes the same.
                torch.manual_seed(seeds[0])
            options["stopping_criteria"] = criteria
            tokens = model.generate(input_ids=ids, attention_mask=mask, **options)
        return self._up_to_their_ends(tokens, first)

    def _padded(self, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
        side, pad = "right" if self._has_encoder else "left", self._options["pad_token_id"]
        tensors = [torch.tensor(each) for each in prompts]
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(rows, True, value, side).to(self._model.device)
            for rows, value in ((tensors, pad), (list(map(torch.ones_like, tensors)), 0))
        )
        return ids, mask

    def _shared_prefix(self, prompts: list[list[int]], mask: Tensor) -> dict[str, Any]:
        """Compute the tokens that all prompts start with once, and give each row their cache."""
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        prefix = [each[0] for each in takewhile(lambda each: len(set(each)) == 1, columns)]
        is_cached = self._settings.get("use_cache") is not False and not self._has_encoder
        if len(prompts) == 1 or len(prefix) < _LEAST_PREFIX or not is_cached:
            return {}
        output = self._model.base_model(torch.tensor([prefix]).to(mask.device), use_cache=True)
        name, cache = _cache_among(output)
        layers = getattr(cache, "layers", [None])
        if any(type(layer).__name__ != "DynamicLayer" for layer in layers):  # Such as a window.
            return {}
        # Padding shifts the prefix. What it pushes out of these places, `generate` computes.
        places = (mask[:, : len(prefix)].cumsum(1) - 1).clamp(min=0)
        for layer in layers:
            layer.keys = layer.keys[0][:, places].transpose(0, 1)
            layer.values = layer.values[0][:, places].transpose(0, 1)
        return {name: cache}

    def _up_to_their_ends(self, tokens: Tensor, first: int) -> list[Written]:
        """A row that has ended goes on, with padding or text, while others are not done."""
        is_end = torch.isin(tokens, tokens.new_tensor(self._ends))
        for place in range(first, tokens.shape[1]) if self._stop else ():
            is_end[:, place] |= self._stop(tokens[:, : place + 1], None)
        rows = zip(tokens[:, first:].tolist(), is_end[:, first:].tolist(), strict=True)
        return [
            Written(row[: ends.index(True) + 1], True) if any(ends) else Written(row, False)
            for row, ends in rows
        ]


class _ActiveRows:
    """A stopping criterion that stops nothing, but notes which `rows` have not ended."""

    def __init__(self, count: int, ends: Sequence[int], stop: Any, device: torch.device) -> None:
        self.rows = self._cached = torch.arange(count, device=device)
        self._count, self._ends, self._stop = count, self.rows.new_tensor(ends), stop

    def __call__(self, tokens: Tensor, scores: Any, **_: Any) -> Tensor:
        has_ended = torch.isin(tokens[:, -1], self._ends)
        if self._stop:
            has_ended |= self._stop(tokens, None)
        if len(going_on := self.rows[~has_ended[self.rows]]):
            self.rows = going_on
        return torch.zeros_like(has_ended)

    def alone_in(self, model: Any) -> Any:
        """Return a stand-in for the model that computes only the rows that have not ended."""

        def narrowed(value: Any) -> Any:
            if hasattr(value, "last_hidden_state"):
                return type(value)(last_hidden_state=value.last_hidden_state[self.rows])
            return value[self.rows] if isinstance(value, Tensor) and value.ndim > 1 else value

        @wraps(model.forward)
        def forward(**inputs: Any) -> Any:
            _, cache = _cache_among(inputs)
            if len(self.rows) == self._count or cache is None:
                return model.forward(**inputs)
            if len(self.rows) < len(self._cached):
                cache.reorder_cache(torch.searchsorted(self._cached, self.rows))
                self._cached = self.rows
            output = model.forward(**{name: narrowed(value) for name, value in inputs.items()})
            all_rows = output.logits.new_zeros(self._count, *output.logits.shape[1:])
            output.logits = all_rows.index_copy_(0, self.rows, output.logits)
            return output

        stand_in = copy(model)  # Other threads may be using the model.
        stand_in.forward = forward
        return stand_in


def _cache_among(values: Mapping[str, Any]) -> tuple[str, Any]:
    """Find the cache and its keyword, which differs between releases of transformers."""
    return next((pair for pair in values.items() if isinstance(pair[1], Cache)), ("", None))


def _flattened(options: dict[str, Any]) -> dict[str, Any]:
    """Make keywords of a `GenerationConfig`, as any keyword would overrule it."""
    config = options.get("generation_config") or {}
    settings = config if isinstance(config, Mapping) else config.to_diff_dict()
    dropped = ("generation_config", "transformers_version", "_from_model_config")
    return {name: value for name, value in {**settings, **options}.items() if name not in dropped}


def _takes_padding(model: Any) -> bool:
    """A decoder is padded on the left, which moves a prompt unless it is told the positions."""
    if model.config.is_encoder_decoder:
        return True
    return (
        not virtual_tokens(model) and "position_ids" in inspect.signature(model.forward).parameters
    )


def _free_bytes(model: Any) -> int:
    """Count the memory that one batch may take. Other batches and tasks need some too."""
    if model.device.type == "cuda":
        unused = torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(
            model.device
        )
        return (torch.cuda.mem_get_info(model.device)[0] + unused) // 3
    return min(psutil.virtual_memory().available // (4 * psutil.cpu_count()), _MOST_CPU_BYTES)


@lru_cache(maxsize=4)
def _stop_at(tokenizer: Any, strings: tuple[str, ...]) -> Any:
    """Make the criterion once, as that reads the whole vocabulary."""
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    return transformers.StopStringCriteria(fast, list(strings))
