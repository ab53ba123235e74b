"""Generates tokens with a Hugging Face model, so that no row depends on the others in its batch."""

import inspect
from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch

from spark_dl_ml._errors import ConfigError, InvalidRows
from spark_dl_ml._network.hugging_face import positions, virtual_tokens
from spark_dl_ml._network.seeds import derive_seed

# With any other value, these would count a row's padding or see it as text.
_BLIND_TO_PADDING = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0),
}


def generate(
    model: Any,
    batch: Mapping[str, Any],
    tokenizer: Any,
    pad: int,
    seed: int,
    options: dict[str, Any],
    most_tokens: int | None,
) -> list[list[int]]:
    """Return the new tokens of each row. It is greedy unless `options` say otherwise."""
    options = {"do_sample": False, "num_beams": 1, "pad_token_id": pad} | _flattened(options)
    options["return_dict_in_generate"] = False
    settings = model.generation_config.to_dict() | options
    if (settings.get("num_return_sequences") or 1) != 1:
        raise ConfigError("num_return_sequences must be 1, as each row gets one text.")
    pairs = zip(batch["input_ids"].tolist(), batch["attention_mask"].tolist(), strict=True)
    prompts = [[token for token, is_real in zip(*pair, strict=True) if is_real] for pair in pairs]
    prompts = [prompt or [settings.get("bos_token_id") or pad] for prompt in prompts]
    _check_room(model, prompts, options.get("max_new_tokens") or 0, most_tokens)
    may_pad = _takes_padding(model) and all(
        settings.get(name) in (None, usual) for name, usual in _BLIND_TO_PADDING.items()
    )
    stop = None
    if strings := settings.get("stop_strings"):
        stop = _stop_at(tokenizer, (strings,) if isinstance(strings, str) else tuple(strings))
        criteria = [*(options.get("stopping_criteria") or ()), stop]
        options |= {"stop_strings": None, "stopping_criteria": criteria}

    def kind(row: int) -> int:
        return row if options["do_sample"] else 0 if may_pad else len(prompts[row])

    ends = np.ravel(settings.get("eos_token_id")).tolist()
    written: dict[int, list[int]] = {}
    for _, alike in groupby(sorted(range(len(prompts)), key=kind), kind):
        rows, device = list(alike), batch["input_ids"].device
        with torch.random.fork_rng(
            [device] * (device.type == "cuda"), enabled=options["do_sample"]
        ):
            if options["do_sample"]:  # A task that Spark runs again writes the same.
                torch.manual_seed(derive_seed(seed, *prompts[rows[0]]))
            tokens = _generate(model, [prompts[row] for row in rows], device, options, stop)
        written.update(zip(rows, (_up_to(ends, each) for each in tokens), strict=True))
    return [written[row] for row in range(len(prompts))]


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
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    takes_positions = "position_ids" in inspect.signature(base.forward).parameters
    return takes_positions and not virtual_tokens(model)


@lru_cache(maxsize=4)
def _stop_at(tokenizer: Any, strings: tuple[str, ...]) -> Any:
    """Make the criterion once, as that reads the whole vocabulary."""
    from transformers import PreTrainedTokenizerFast, StopStringCriteria

    return StopStringCriteria(PreTrainedTokenizerFast(tokenizer_object=tokenizer), list(strings))


def _generate(
    model: Any, prompts: list[list[int]], device: torch.device, options: dict[str, Any], stop: Any
) -> list[list[int]]:
    longest, has_encoder = max(map(len, prompts)), model.config.is_encoder_decoder

    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        gaps = ([value] * (longest - len(row)) for row in rows)
        pairs = zip(rows, gaps, strict=True)
        filled = [row + gap if has_encoder else gap + row for row, gap in pairs]
        return torch.tensor(filled).to(device)

    ids = padded(prompts, options["pad_token_id"])
    mask = padded([[1] * len(prompt) for prompt in prompts], 0)
    tokens = model.generate(input_ids=ids, attention_mask=mask, **options)
    first = 1 if has_encoder else longest  # A decoder has a start token.
    ends = torch.full((len(tokens),), tokens.shape[1], device=tokens.device)
    # A row that has met a stop string goes on, with padding or text, while others are not done.
    for end in range(tokens.shape[1] - 1, first, -1) if stop else ():
        ends[stop(tokens[:, :end], None)] = end
    return [row[first:end] for row, end in zip(tokens.tolist(), ends.tolist(), strict=True)]


def _up_to(ends: list[int], tokens: list[int]) -> list[int]:
    """Cut off the padding of a row that has ended before the others."""
    return tokens[: next((place + 1 for place, each in enumerate(tokens) if each in ends), None)]


def _check_room(model: Any, prompts: list[list[int]], new: int, most: int | None) -> None:
    new *= not model.config.is_encoder_decoder
    if (room := positions(model)) is not None:
        most = min(room - new, most or room)
    if most is not None and any(too_long := [len(prompt) > most for prompt in prompts]):
        beside = f" beside {new} new ones" if new else ""
        raise InvalidRows(
            f"A prompt has more than the {most} tokens that the model has room for{beside}. "
            f"Shorten it{', or lower maxNewTokens' if new else ''}.",
            too_long,
        )
