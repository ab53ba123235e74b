"""Generates tokens with a Hugging Face model, so that no row depends on the others in its batch."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch

from spark_dl_ml._core.seeds import derive_seed
from spark_dl_ml._errors import ConfigError, DataError

# With any other value, these would count a row's padding or see it as text.
_BLIND_TO_PADDING = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0),
}


def generate(
    model: Any, batch: Mapping[str, Any], pad: int, seed: int, options: dict[str, Any]
) -> list[list[int]]:
    """Return the new tokens of each row. It is greedy unless `options` say otherwise."""
    options = {"do_sample": False, "num_beams": 1, "pad_token_id": pad} | options
    options["return_dict_in_generate"] = False
    settings = model.generation_config.to_dict() | options
    if (settings.get("num_return_sequences") or 1) != 1:
        raise ConfigError("num_return_sequences must be 1, as each row gets one text.")
    pairs = zip(batch["input_ids"].tolist(), batch["attention_mask"].tolist(), strict=True)
    prompts = [[token for token, is_real in zip(*pair, strict=True) if is_real] for pair in pairs]
    prompts = [prompt or [settings.get("bos_token_id") or pad] for prompt in prompts]
    _check_room(model, max(map(len, prompts)), options)
    may_pad = all(settings.get(name) in (None, usual) for name, usual in _BLIND_TO_PADDING.items())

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
            tokens = _generate(model, [prompts[row] for row in rows], device, options)
        written.update(zip(rows, (_up_to(ends, each) for each in tokens), strict=True))
    return [written[row] for row in range(len(prompts))]


def _generate(
    model: Any, prompts: list[list[int]], device: torch.device, options: dict[str, Any]
) -> list[list[int]]:
    longest, has_encoder = max(map(len, prompts)), model.config.is_encoder_decoder

    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        gaps = ([value] * (longest - len(row)) for row in rows)
        pairs = zip(rows, gaps, strict=True)
        return torch.tensor([row + gap if has_encoder else gap + row for row, gap in pairs]).to(
            device
        )

    ids = padded(prompts, options["pad_token_id"])
    mask = padded([[1] * len(prompt) for prompt in prompts], 0)
    tokens = model.generate(input_ids=ids, attention_mask=mask, **options)
    return tokens[:, 1 if has_encoder else longest :].tolist()  # A decoder has a start token.


def _up_to(ends: list[int], tokens: list[int]) -> list[int]:
    """Cut off the padding of a row that has ended before the others."""
    return tokens[: next((place + 1 for place, each in enumerate(tokens) if each in ends), None)]


def _check_room(model: Any, prompt: int, options: dict[str, Any]) -> None:
    most, new = (
        getattr(model.config, "max_position_embeddings", None),
        options.get("max_new_tokens", 0),
    )
    if most and not model.config.is_encoder_decoder and prompt + new > most:
        raise DataError(
            f"A prompt of {prompt} tokens and {new} new ones exceed the model's {most}. Shorten "
            f"it, or cut all prompts with tokenizer=Tokenize(name, maxLength={most - new})."
        )
