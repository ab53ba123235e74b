"""Sentence embeddings from a pretrained encoder."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, summarize

_MODULES = "modules.json"  # Only a model of sentence-transformers has this file.


class TextEmbedder(nn.Module):
    """A text's vector from a Hugging Face encoder, of length 1 unless `normalize` is off.

    An encoder that was loaded from a model of sentence-transformers gets that model's pooling and
    layers, and `Tokenize` takes its length. Any other gives the mean of its token states.
    `encoder` may also be the `SentenceTransformer` itself.

    >>> TorchModel(model=TextEmbedder(encoder), featuresCol="text", preprocess=Tokenize(name))
    """

    __module__ = "spark_dl_ml.models"

    maxLength: int | None = None
    """The tokens at which its maker cuts a text."""
    prompt: str = ""
    """What its maker puts before a text."""
    lowerCase: bool = False
    """Whether its maker lowers a text's case, beyond what the tokenizer does."""
    _size: int | None = None

    def __init__(self, encoder: nn.Module, normalize: bool = True) -> None:
        super().__init__()
        is_whole = hasattr(encoder, "max_seq_length") and isinstance(encoder, nn.Sequential)
        maker: Any = encoder if is_whole else _maker_of(encoder)
        self.encoder: nn.Module = maker[0].auto_model if is_whole else encoder
        self.normalize = normalize
        if maker is not None:
            self._follow(maker)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **others: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **others)[0]
        if virtual := states.shape[1] - attention_mask.shape[1]:  # Prompt tuning adds tokens.
            attention_mask = nn.functional.pad(attention_mask, (virtual, 0), value=1)
        if hasattr(self, "pooling"):
            features = {"token_embeddings": states, "attention_mask": attention_mask}
            vectors = self.pooling(features)["sentence_embedding"]
        else:
            mask = attention_mask.unsqueeze(-1).to(states.dtype)
            vectors = (states * mask).sum(1) / mask.sum(1).clamp(min=1)
        vectors = vectors[:, : self._size]
        return nn.functional.normalize(vectors) if self.normalize else vectors

    def _follow(self, maker: Any) -> None:
        first, *layers = maker
        self.maxLength, self.lowerCase = maker.max_seq_length, first.do_lower_case
        self.prompt = maker.prompts.get(maker.default_prompt_name) or ""
        self._size = maker.truncate_dim
        if self.prompt and not all(getattr(each, "include_prompt", True) for each in layers):
            raise ConfigError(
                "This model leaves its default prompt out of the pooling, which TextEmbedder "
                "cannot. Pass a SentenceTransformer whose default_prompt_name is None."
            )
        if layers and type(layers[-1]).__name__ == "Normalize":  # `normalize` decides that.
            layers.pop()
        # Most take the mean, for which executors need not import sentence-transformers.
        if [getattr(each, "pooling_mode", None) for each in layers] != ["mean"]:
            self.pooling = nn.Sequential(*layers).to(next(self.encoder.parameters()).dtype)


def _maker_of(encoder: nn.Module) -> Any:
    """Load the model of sentence-transformers that an encoder came from, if there is one."""
    if not (name := getattr(encoder, "name_or_path", "")):
        return None
    try:
        if not _lists_modules(name):
            return None
        require("sentence_transformers", "That")
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(name, device="cpu")
    except Exception as error:
        raise ConfigError(
            f"TextEmbedder cannot load the pooling and length of {name!r}. Pass it the "
            "SentenceTransformer, or for the plain mean set encoder.name_or_path = ''. "
            + summarize(error)
        ) from error


def _lists_modules(name: str) -> bool:
    """Unlike the check of sentence-transformers, this does not take a hub out of reach for a no."""
    from huggingface_hub import errors, hf_hub_download

    if Path(name).is_dir():
        return Path(name, _MODULES).exists()
    try:
        return bool(hf_hub_download(name, _MODULES))
    except errors.LocalEntryNotFoundError as error:  # Also for the bare 404 of a mirror.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) != 404:
            raise
    except errors.EntryNotFoundError:
        pass
    return False
