"""Hugging Face's conventions: the name of the labels, and the tokens that a model has room for."""

from typing import Any

MADE_LABELS = "labels"
"""A result of `preprocess` under this key stands for a lone label."""


def positions(network: Any) -> int | None:
    """Return the most tokens of text that it takes, if its config says."""
    most = getattr(getattr(network, "config", None), "max_position_embeddings", None)
    return most - virtual_tokens(network) if most and most > 0 else None


def virtual_tokens(network: Any) -> int:
    """Count the tokens that prompt tuning and its kin put before a text."""
    return getattr(getattr(network, "active_peft_config", None), "num_virtual_tokens", 0)
