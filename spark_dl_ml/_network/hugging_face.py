"""Hugging Face's conventions: the name of the labels, a model's room for tokens, and its files."""

from pathlib import Path
from typing import Any

MADE_LABELS = "labels"
"""A result of `preprocess` under this key stands for a lone label."""


def positions(network: Any) -> int | None:
    """Return the most tokens of text that it takes, if its config says."""
    most = getattr(getattr(network, "config", None), "max_position_embeddings", None)
    return most - virtual_tokens(network) if most and most > 0 else None


def virtual_tokens(network: Any) -> int:
    """Count the tokens that prompt tuning and similar adapters put before a text."""
    return getattr(getattr(network, "active_peft_config", None), "num_virtual_tokens", 0)


def lists_modules(name: str, revision: str | None = None) -> bool:
    """Whether it is a model of sentence-transformers.

    That library's own check says no when the hub cannot be reached. This one raises.
    """
    from huggingface_hub import errors, hf_hub_download

    if Path(name).is_dir():
        return Path(name, "modules.json").exists()
    try:
        return bool(hf_hub_download(name, "modules.json", revision=revision))
    except errors.LocalEntryNotFoundError as error:  # Also for the bare 404 of a mirror.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) != 404:
            raise
    except errors.EntryNotFoundError:
        pass
    return False
