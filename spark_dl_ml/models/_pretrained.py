"""Networks around a pretrained one from Hugging Face, which make its output one tensor."""

from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._network.hugging_face import lists_modules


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
        maker: Any = encoder if is_whole else _sentence_transformer_of(encoder)
        self.encoder: nn.Module = maker[0].auto_model if is_whole else encoder
        self.normalize = normalize
        if maker is not None:
            self._copy_settings(maker)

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

    def _copy_settings(self, maker: Any) -> None:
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


class ImageEmbedder(nn.Module):
    """An image's vector from a Hugging Face encoder: its pooled output, or else its first token.

    >>> TorchModel(model=ImageEmbedder(encoder), preprocess=ProcessImages(processor))
    """

    __module__ = "spark_dl_ml.models"

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, **inputs: Tensor) -> Tensor:
        # A model of images and texts, such as CLIP, has this method for the images alone.
        output = getattr(self.encoder, "get_image_features", self.encoder)(**inputs)
        for name in ("image_embeds", "pooler_output"):
            if (pooled := getattr(output, name, None)) is not None:
                return pooled.flatten(1)
        return output if isinstance(output, Tensor) else output.last_hidden_state[:, 0]


class OneLogit(nn.Module):
    """One logit of a Hugging Face classifier, through an `activation`.

    If the tokens have a second axis, of several texts for each row, it gives one for each text.

    >>> TorchModel(model=OneLogit(reranker, 0, nn.Sigmoid()), preprocess=Tokenize(name))
    """

    __module__ = "spark_dl_ml.models"

    def __init__(self, classifier: Any, index: int, activation: nn.Module | None = None) -> None:
        super().__init__()
        self.classifier, self.config, self.index = classifier, classifier.config, index
        self.activation = nn.Identity() if activation is None else activation

    def forward(self, **inputs: Tensor) -> Tensor:
        if "input_ids" in inputs and inputs["input_ids"].ndim == 3:
            texts = range(inputs["input_ids"].shape[1])
            return torch.cat([self(**{n: v[:, i] for n, v in inputs.items()}) for i in texts], 1)
        logit = self.classifier(**inputs).logits[:, self.index, None].float()
        with torch.autocast(logit.device.type, enabled=False):
            return self.activation(logit)


def _sentence_transformer_of(encoder: nn.Module) -> Any:
    """Load the model of sentence-transformers that an encoder came from, if there is one."""
    if not (name := getattr(encoder, "name_or_path", "")):
        return None
    try:
        if not lists_modules(name):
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
