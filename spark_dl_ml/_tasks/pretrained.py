"""Loads a Hugging Face model by its name or folder, on the driver, with the libraries' loaders."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._network.hugging_face import lists_modules

EMBED_TEXT, EMBED_IMAGE = "feature-extraction", "image-feature-extraction"
TEXT, IMAGE, ZERO_SHOT = "text-classification", "image-classification", "zero-shot-classification"
TAGS, SPEECH, GENERATE = "token-classification", "automatic-speech-recognition", "text-generation"

_AUTO_CLASSES = {
    EMBED_IMAGE: "AutoModel",
    TEXT: "AutoModelForSequenceClassification",
    ZERO_SHOT: "AutoModelForSequenceClassification",
    IMAGE: "AutoModelForImageClassification",
    TAGS: "AutoModelForTokenClassification",
}
# The task that the name of a model's class stands for. The first that matches counts.
_ARCHITECTURES = {
    "ForSequenceClassification": TEXT,
    "ForImageClassification": IMAGE,
    "ForTokenClassification": TAGS,
    "ForCTC|(Whisper|Moonshine|Speech2Text)For": SPEECH,
    "ForCausalLM|LMHeadModel|ForConditionalGeneration": GENERATE,
}
# Weights that files may lack, since only training reads them.
_ONLY_FOR_TRAINING = ("masked_spec_embed", "num_batches_tracked", "mask_token")


@dataclass(frozen=True)
class Pretrained:
    """The Params that name a model."""

    name: str
    revision: str | None = None
    trusts_code: bool = False

    @cached_property
    def config(self) -> Any:
        require("transformers", "Loading a model by name")
        from transformers.utils import find_adapter_config_file

        if Path(self.name).is_dir() and find_adapter_config_file(self.name):
            adapter = self._load("PeftConfig", "peft")
            base = adapter.base_model_name_or_path, adapter.revision
            return Pretrained(*base, self.trusts_code).config
        return self._load("AutoConfig")

    @property
    def own_task(self) -> str | None:
        """The task that it was trained for, if its files say."""
        name = (self.config.architectures or [""])[0]
        task = next((task for part, task in _ARCHITECTURES.items() if re.search(part, name)), None)
        with self._explain_errors():
            if task in (None, GENERATE) and lists_modules(self.name, self.revision):
                return EMBED_TEXT
        has_no_head = task is None and name.endswith(("Model", "WithProjection"))
        # One for both images and texts, or for sound, leaves the task open.
        if not has_no_head or any(hasattr(self.config, n) for n in ("vision_config", "conv_dim")):
            return task
        return EMBED_IMAGE if self.takes_images else EMBED_TEXT

    @property
    def takes_images(self) -> bool:
        return hasattr(getattr(self.config, "vision_config", self.config), "num_channels")

    def processor(self, task: str) -> Any:
        """Load its tokenizer, image processor or processor of speech."""
        if task in (IMAGE, EMBED_IMAGE):
            return self._load("AutoImageProcessor")
        if task == SPEECH:
            return self._load("AutoProcessor")
        tokenizer = self._load("AutoTokenizer")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # It is made up if its files lack.
            raise ConfigError(f"model {self.name!r} has no tokenizer. Save one into its folder.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        room = getattr(self.config, "max_position_embeddings", None) or 0
        if 0 < room < tokenizer.model_max_length:
            tokenizer.model_max_length = room
        if task != GENERATE and getattr(self.config, "summary_type", None) != "last":
            tokenizer.padding_side = "right"  # On the left, it would move a text's positions.
        return tokenizer

    def network(self, task: str, **options: Any) -> tuple[Any, list[str]]:
        """Load it for a task, and name the weights that it did not come with."""
        network, report = self._load(self._auto_class(task), output_loading_info=True, **options)
        missing = [name for name in report["missing_keys"] if not name.endswith(_ONLY_FOR_TRAINING)]
        config = network.config.get_text_config()
        if task in (TEXT, ZERO_SHOT) and getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = self.processor(task).pad_token_id  # It marks a text's end.
        return network, sorted(missing)

    def trained_network(self, task: str) -> Any:
        """Load it for a task, unless a part of it would be random."""
        network, missing = self.network(task)
        if task == EMBED_IMAGE and missing and all(name.startswith("pooler.") for name in missing):
            network.pooler, missing = None, []  # A classifier was trained on the first token.
        if missing:
            raise ConfigError(
                f"model {self.name!r} was not trained for {task!r}: it lacks weights such as "
                f"{missing[0]!r}. Choose another task, or fine-tune it with HuggingFaceEstimator."
            )
        return network

    def end_token(self, tokenizer: Any) -> int:
        """Choose the token that ends an answer: the tokenizer's, if the model stops at it."""
        ends = []
        with suppress(ConfigError):  # Not every model has this file.
            ends = np.ravel(self._load("GenerationConfig").eos_token_id or []).tolist()
        return ends[0] if ends and tokenizer.eos_token_id not in ends else tokenizer.eos_token_id

    def base_name(self, task: str) -> str:
        """Name the part of the network that lies below a task's head."""
        import torch
        import transformers

        with self._explain_errors(), torch.device("meta"):
            auto = getattr(transformers, self._auto_class(task))
            network = auto.from_config(self.config, trust_remote_code=self.trusts_code)
        return network.base_model_prefix

    def of_sentence_transformers(self, cls: str) -> Any:
        return self._load(cls, "sentence_transformers", device="cpu")

    def _auto_class(self, task: str) -> str:
        if task == SPEECH:
            is_ctc = not self.config.is_encoder_decoder
            return "AutoModelForCTC" if is_ctc else "AutoModelForSpeechSeq2Seq"
        if task == GENERATE:
            is_causal = not self.config.is_encoder_decoder
            return "AutoModelForCausalLM" if is_causal else "AutoModelForSeq2SeqLM"
        if task == EMBED_IMAGE and "WithProjection" in str(self.config.architectures):
            return self.config.architectures[0]
        return _AUTO_CLASSES[task]

    def _load(self, name: str, package: str = "transformers", **options: Any) -> Any:
        require(package, "Loading a model by name")
        with self._explain_errors():
            cls = getattr(__import__(package), name)
            load = getattr(cls, "from_pretrained", cls)
            options |= {"revision": self.revision, "trust_remote_code": self.trusts_code}
            loaded = load(self.name, **options)
        # Executors cannot import the code that came with a model, so it travels with the weights.
        for module in [name for name in sys.modules if name.startswith("transformers_modules.")]:
            cloudpickle.register_pickle_by_value(sys.modules[module])
        return loaded

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise ConfigError(
                    f"model {self.name!r} comes with code of its own. Read that, and if you trust "
                    "it, set trustRemoteCode=True and pin the revision."
                ) from None
            raise ConfigError(
                f"model {self.name!r} cannot be loaded. It must suit the task, and be a name on "
                f"the Hugging Face Hub or a folder on the driver. {summarize(error)}"
            ) from error
