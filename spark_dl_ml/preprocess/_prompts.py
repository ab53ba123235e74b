"""A language model's prompts, which are the same when it writes and when it learns its answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data import answers, templates
from spark_dl_ml._data.preprocessing import Preprocessor, only_column
from spark_dl_ml._errors import InvalidRow, InvalidRows, summarize
from spark_dl_ml._network.hugging_face import MADE_LABELS, positions
from spark_dl_ml.preprocess._encoder import IGNORED, Encoder, as_plain
from spark_dl_ml.preprocess._sequences import PadSequences
from spark_dl_ml.preprocess._text import Tokenize

Messages = list[dict[str, str]]

_CUT_SHORT = "An answer was cut short. Raise maxNewTokens."


@dataclass(frozen=True, kw_only=True)
class Prompts(Preprocessor):
    """The `preprocess` of a `TextGenerator`, whose `predictStep` is `write`.

    >>> Prompts(tokenize=Tokenize(name), template="Sum up: {text}", chat=tokenizer)(columns)
    """

    __module__ = "spark_dl_ml.preprocess"

    threadSafe = rowWise = True

    tokenize: Tokenize
    template: str | None = None
    system: str | None = None
    chat: Any = None
    """The tokenizer whose chat template is applied, if any."""

    def __call__(self, columns: Mapping[str, Any]) -> np.ndarray:
        if self.chat is None:
            return np.array(self._texts(columns), object)
        return np.array(list(map(self._rendered, self._conversations(columns))), object)

    def write(
        self,
        model: Any,
        prompts: list[str],
        *,
        options: dict[str, Any],
        seed: int,
        most_rows: int | None,
        data_type: pa.DataType | None,
        choices: Sequence[str],
        columns: Sequence[str] | None,
        reason_column: str | None,
        widens: bool,
    ) -> dict[str, list[Any]]:
        """Return the answers in one of the `columns`, or with None their fields in one each."""
        import torch

        from spark_dl_ml._torch.scoring.generation import Writer

        if widens and not torch.is_autocast_enabled(model.device.type):
            model.float()
        encoder, grammar = self._encoder_for(model), answers.grammar(data_type, choices)
        writer = Writer(model, encoder.tokenizer, encoder.pad_id, seed, options)
        ids = [each.ids for each in encoder.encode([prompts])]
        written = writer.write(ids, None, most_rows, grammar)
        failed = [bool(grammar) and not each.has_ended for each in written]
        kept = [each for each in written if each.has_ended or not grammar]
        texts = encoder.tokenizer.decode_batch([each.tokens for each in kept])
        values = [answers.read(text, data_type, choices) for text in texts]
        if columns is None:
            result = {field.name: [row[field.name] for row in values] for field in data_type or ()}
        else:
            result = dict.fromkeys(columns, values)
        if reason_column:
            result[reason_column] = ["stop" if each.has_ended else "length" for each in kept]
        if any(failed):
            raise InvalidRows(_CUT_SHORT, failed, result)
        return result

    def _encoder_for(self, model: Any) -> Encoder:
        encoder = self.tokenize._with(_is_for_prompts=True).forNetwork(model)._encoder
        return replace(encoder, adds_special_tokens=self.chat is None)

    def _texts(self, columns: Mapping[str, Any]) -> Sequence[Any]:
        if self.template:
            return templates.fill(self.template, columns, self._as_text)
        return only_column(columns, self)

    def _conversations(self, columns: Mapping[str, Any]) -> list[Messages]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        result = []
        for cell in self._texts(columns):
            if isinstance(cell, str):
                text = cell if self.template else self._as_text(cell)
                result.append([*system, {"role": "user", "content": text}])
                continue
            if not len(cell) or any(not m or None in (m["role"], m["content"]) for m in cell):
                raise InvalidRow("A conversation is empty, or has a null.")
            own = [{key: self._as_text(m[key]) for key in ("role", "content")} for m in cell]
            result.append(own if own[0]["role"] == "system" else system + own)
        return result

    def _rendered(self, messages: Messages) -> str:
        from jinja2 import TemplateError

        # As in transformers' pipeline, the model goes on with a last message that is its own.
        goes_on = messages[-1]["role"] == "assistant"
        how = {"continue_final_message": goes_on, "add_generation_prompt": not goes_on}
        try:
            return self.chat.apply_chat_template(messages, tokenize=False, **how)
        except (TemplateError, ValueError) as error:
            raise InvalidRow(f"The chat template refuses a row. {summarize(error)}") from None

    def _as_text(self, text: str) -> str:
        """Defuse what would be a control token, such as the end of a turn."""
        return self._control_tokens.sub(lambda found: as_plain(found[0]), text)

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        added = self.tokenize._encoder.tokenizer.get_added_tokens_decoder().values()
        tokens = (each.content for each in added if each.special or each.content[0] == "<")
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


@dataclass(frozen=True, kw_only=True)
class PromptsWithAnswers(Preprocessor):
    """Makes tokens and labels, for a model to learn the answers and their end but no prompt."""

    threadSafe = makesLabels = True

    prompts: Prompts
    labelCols: Sequence[str]
    """The column of answers. Without one, they are the assistant's turns in a conversation."""
    encoder: Encoder
    end: int
    room: int | None
    has_encoder: bool

    @classmethod
    def of(cls, prompts: Prompts, label: str, model: Any, end: int) -> "PromptsWithAnswers":
        """`model` need only have the network's `config`."""
        return cls(
            prompts=prompts,
            labelCols=[label] if label else [],
            encoder=prompts._encoder_for(model),
            end=end,
            room=positions(model),
            has_encoder=model.config.is_encoder_decoder,
        )

    def __call__(self, columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
        features = {name: cells for name, cells in columns.items() if name not in self.labelCols}
        if self.labelCols:
            texts = self.prompts(features)
            given = columns.get(self.labelCols[0], [""] * len(texts))
            rows = list(map(self._example, texts, map(self.prompts._as_text, given)))
        else:
            rows = list(map(self._turns, self.prompts._conversations(features)))
        most = self.room or self.encoder.length
        if any(too_long := [max(map(len, row)) > most for row in rows]):
            raise InvalidRows(f"A prompt with its answer has more than {most} tokens.", too_long)
        ids, labels = zip(*rows, strict=True)
        padded_ids, mask = PadSequences(value=self.encoder.pad_id)(ids)
        return {
            "input_ids": padded_ids,
            "attention_mask": mask.astype(np.int64),
            MADE_LABELS: PadSequences(value=IGNORED)(labels)[0],
        }

    def _example(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        ids = self.encoder.encode([[prompt]])[0].ids or [self.end]
        bare = replace(self.encoder, adds_special_tokens=False, cuts=False)
        target = [*bare.encode([[answer]])[0].ids, self.end]
        return (ids, target) if self.has_encoder else (ids + target, [IGNORED] * len(ids) + target)

    def _turns(self, messages: Messages) -> tuple[list[int], list[int]]:
        examples = [
            self._example(self.prompts._rendered(messages[:turn]), message["content"])
            for turn, message in enumerate(messages)
            if turn and message["role"] == "assistant"
        ]
        if not examples:
            raise InvalidRow("A conversation has no answer by the role 'assistant'.")
        *earlier, (ids, labels) = examples
        for own_ids, own_labels in [] if self.has_encoder else earlier:
            if ids[: len(own_ids) - 1] == own_ids[:-1]:  # Or the template rewrites earlier turns.
                for place in np.flatnonzero(np.not_equal(own_labels, IGNORED)):
                    labels[place] = ids[place]
        return ids, labels
