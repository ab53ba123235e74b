"""Text as the keyword inputs of a Hugging Face model, and its outputs as text."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from os import PathLike
from typing import Any

import numpy as np

from spark_dl_ml._data import templates
from spark_dl_ml._data.preprocessing import Cells, Preprocessor
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._network.hugging_face import MADE_LABELS, positions, virtual_tokens
from spark_dl_ml.preprocess._encoder import (
    FIELDS,
    IGNORED,
    Encoder,
    encoder_of,
    label_tokens,
    parse,
    tag_words,
    word_starts,
)

_LONGEST = 1 << 20  # Beyond this, a tokenizer's own limit only says that it has none.
_MOST_TOKENS = 1 << 15  # Without maxLength, as each row of a batch is padded to the longest.
_WORD_STARTS = "word_starts"
_MASK = "attention_mask"


class Tokenize(Preprocessor):
    """Turns a column of text, or two as pairs, into a Hugging Face model's keyword inputs.

    `tokenizer` is a Hugging Face tokenizer, or its name or folder. It is copied into this object,
    so workers and saved models need the `tokenizers` package and no hub. Texts are cut at
    `maxLength` tokens, by default the model's limit, and padded as the model needs: to the longest
    in the batch, or with `padToMaxLength` to `maxLength`. A text may also be an array of words.

    With `labels` it also makes the labels for `loss="model"`. That is "causal" for the text
    itself, or the name of a column: of target texts, or of a tag for each word. `tags` lists the
    tags' names in the order of the model's outputs.

    >>> net.setParams(featuresCol="text", preprocess=Tokenize(name, maxLength=128))
    >>> net.setParams(loss="model", preprocess=Tokenize(name, labels="summary"))
    """

    __module__ = "spark_dl_ml.preprocess"

    threadSafe = True

    # Defaults, which an object from an earlier release's save also needs.
    labels: str | None = None
    tags: list[str] | None = None
    _has_max_length: bool | None = None
    _has_chat_template = False
    _is_for_prompts = False
    """Whether a text that is too long is invalid, unless it has a maxLength."""
    _template: str | None = None
    _hypotheses: Sequence[str] = ()
    """Each text is paired with each of these, along a second axis."""
    _changes: Mapping[str, Any] = {}
    """What the network needs to be different in the `Encoder`."""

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
        tokenizer = fast_tokenizer(tokenizer)
        pad = tokenizer.pad_token or tokenizer.eos_token  # It is masked, and has no label.
        if pad is None:
            raise ConfigError("The tokenizer cannot pad. Set its pad_token.")
        length = maxLength or tokenizer.model_max_length
        if padToMaxLength and length > _LONGEST:
            raise ConfigError("padToMaxLength needs maxLength, as this tokenizer has no limit.")
        own = parse(tokenizer.backend_tokenizer.to_str())
        own.enable_truncation(min(length, _LONGEST), direction=tokenizer.truncation_side)
        own.enable_padding(
            direction="right" if labels else tokenizer.padding_side,
            pad_id=tokenizer.convert_tokens_to_ids(pad),
            pad_type_id=tokenizer.pad_token_type_id,
            pad_token=pad,
            length=length if padToMaxLength else None,
        )
        self.definition: str = own.to_str()
        self.names = [name for name in FIELDS if name in tokenizer.model_input_names]
        self._has_max_length = maxLength is not None
        self._has_chat_template = bool(tokenizer.chat_template)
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
        encoder = self._encoder
        is_ragged = not encoder.pads_to_length and encoder.pad_side == "right"
        if not is_ragged or _MASK not in self.names or self._hypotheses:
            return []
        return sorted(self.names, key=_MASK.__eq__)

    def __call__(self, columns: Cells) -> dict[str, np.ndarray]:
        given = dict(columns) if isinstance(columns, Mapping) else {"": columns}
        target = given.pop(self.labelCols[0], None) if self.labelCols else None
        if self._template:
            given = {"": templates.fill(self._template, given)}
        if len(given) > 2:
            raise ConfigError(f"Tokenize takes one column or two, but got {list(given)}.")
        encoder, texts = self._encoder, list(given.values())
        are_words = len(texts) == 1 and all(isinstance(cell, list) for cell in texts[0])
        _check_strings(texts[0] if are_words else texts)
        if self._hypotheses:
            return self._paired_with_hypotheses(texts[0])
        encoded = encoder.encode([list(map(" ".join, texts[0]))] if are_words else texts)
        result = {name: encoder.padded(encoded, name) for name in self.names}
        if self.labels == "causal":
            return result | {MADE_LABELS: encoder.padded(encoded, "input_ids", IGNORED)}
        if self.labels and are_words:
            starts, width = word_starts(encoder, encoded, texts[0]), result["input_ids"].shape[1]
            if target is None:
                return result | {_WORD_STARTS: starts}
            return result | {MADE_LABELS: label_tokens(starts, target, self.tags, width)}
        if target is None:
            return result
        _check_strings([target])
        labels = encoder.padded(encoder.encode([target]), "input_ids", IGNORED)
        return result | {MADE_LABELS: labels}

    def forNetwork(self, network: Any) -> "Tokenize":
        """Return a copy that pads as this network needs, and by default has its length."""
        own, encoder = copy(self), self._encoder
        own._changes = changes = _padding_for(network, encoder.pad_id)
        own.mayPad = _takes_padding(network)
        changes["pads_to_length"] = encoder.pads_to_length and own.mayPad
        length = encoder_of(self.definition, self._has_chat_template).length
        if embedder := _embedder_in(network):
            changes |= {"prompt": embedder.prompt, "lower_case": embedder.lowerCase}
        room = positions(embedder.encoder if embedder else network)
        if self._has_max_length is None:  # Any less than the network's room was the user's choice.
            own._has_max_length = length < (room or 0)
        if own._has_max_length:
            return own
        if self._is_for_prompts:
            changes |= {"length": room or length, "cuts": False, "pads_to_length": False}
        else:
            changes["length"] = (embedder and embedder.maxLength) or min(length, room or length)
        return own

    def tagWords(self, model: Any, batch: Mapping[str, Any]) -> list[list[Any]]:
        """A `predictStep` that gives each word the likeliest tag of its first token.

        Tags are names if `tags` was given, and else numbers. A word that was cut off gets None.
        """
        if _WORD_STARTS not in batch:
            raise ConfigError("tagWords needs arrays of words, and a Tokenize with their labels.")
        logits = model(**{name: batch[name] for name in self.names}).logits
        logits = logits[:, -batch["input_ids"].shape[1] :]  # Prompt tuning puts its tokens first.
        return tag_words(batch[_WORD_STARTS].tolist(), logits.argmax(-1).tolist(), self.tags)

    def generate(
        self, model: Any, batch: Mapping[str, Any], seed: int = 0, **options: Any
    ) -> list[str]:
        """A `predictStep` that writes a text for each row. `options` go to `model.generate`."""
        from spark_dl_ml._torch.scoring.generation import Writer

        encoder = self._encoder
        # One that fills the length may have been cut, which the user has not asked for.
        may_be_cut = not self._is_for_prompts and self._has_max_length is False
        pairs = zip(batch["input_ids"], batch[_MASK].bool(), strict=True)
        writer = Writer(model, encoder.tokenizer, encoder.pad_id, seed, options)
        prompts = [ids[is_real].tolist() for ids, is_real in pairs]
        written = writer.write(prompts, encoder.length - 1 if may_be_cut else None)
        return encoder.tokenizer.decode_batch([each.tokens for each in written])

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

    def _with(self, **attributes: Any) -> "Tokenize":
        """Return a copy that a task has changed."""
        vars(own := copy(self)).update(attributes)
        return own

    def _paired_with_hypotheses(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        encoder, count = self._encoder, len(self._hypotheses)
        premises = [text for text in map(encoder.shortened, texts) for _ in range(count)]
        encoded = encoder.encode([premises, [*self._hypotheses] * len(texts)])
        return {n: encoder.padded(encoded, n).reshape(len(texts), count, -1) for n in self.names}

    @property
    def _encoder(self) -> Encoder:
        encoder = replace(encoder_of(self.definition, self._has_chat_template), **self._changes)
        if encoder.length > _MOST_TOKENS and not self._has_max_length:
            return replace(encoder, length=_MOST_TOKENS, cuts=False)
        return encoder


def fast_tokenizer(tokenizer: Any) -> Any:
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


def _check_strings(lists: Sequence[Sequence[Any]]) -> None:
    for cell in chain.from_iterable(lists):
        if not isinstance(cell, str):
            raise DataError(f"Tokenize takes strings, not {type(cell).__name__}. Cast the column.")


def _padding_for(network: Any, pad_id: int) -> dict[str, Any]:
    """Choose the padding that leaves each row's output as it is alone.

    Padding on the left moves a text to other positions. A network of the user's may count on it.
    """
    if not (classifiers := _classifiers(network)):
        return {"pad_side": "right"} if _embedder_in(network) else {}
    if getattr(classifiers[0].config, "summary_type", None) == "last":  # As XLNet does.
        return {"pad_side": "left"}
    changes: dict[str, Any] = {"pad_side": "right", "fills_empty": True}
    if classifiers[0].config.is_encoder_decoder:  # It needs as many end tokens in each row.
        changes["plain_token"] = classifiers[0].config.eos_token_id
    for config in (each.config.get_text_config() for each in _decoders(network)):
        changes["pad_id"] = config.pad_token_id
        if config.pad_token_id not in range(config.vocab_size):
            raise ConfigError(
                "The classifier finds the end of a text by its config.pad_token_id, which is "
                f"{config.pad_token_id}. Set model.config.pad_token_id = {pad_id}."
            )
    return changes


def _takes_padding(network: Any) -> bool:
    """Prompt tuning gives a decoder's classifier no ids, so it reads the very last position."""
    tuned = (each for each in _layers(network, "PeftModel") if virtual_tokens(each))
    return not any(
        _decoders(each) and each.active_peft_config.peft_type != "PREFIX_TUNING" for each in tuned
    )


def _embedder_in(network: Any) -> Any:
    return next(iter(_layers(network, "TextEmbedder")), None)


def _classifiers(network: Any) -> list[Any]:
    found = _layers(network, "ForSequenceClassification", "ForTokenClassification")
    return [each for each in found if hasattr(each, "config")]


def _decoders(network: Any) -> list[Any]:
    """Find the classifiers that score a text's last token."""
    found = _layers(network, "ForSequenceClassification")
    return [each for each in found if hasattr(each, "score") and hasattr(each, "config")]


def _layers(network: Any, *endings: str) -> list[Any]:
    """Find layers by how the name of their class ends, which is where transformers has the task."""
    layers = network.modules() if hasattr(network, "modules") else ()
    return [
        each for each in layers if any(c.__name__.endswith(endings) for c in type(each).__mro__)
    ]
