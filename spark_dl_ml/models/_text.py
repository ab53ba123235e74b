"""Sentence embeddings from a pretrained encoder."""

from torch import Tensor, nn


class TextEmbedder(nn.Module):
    """The mean of a Hugging Face encoder's token states, of length 1 unless `normalize` is off.

    >>> TorchModel(model=TextEmbedder(encoder), featuresCol="text", preprocess=Tokenize(name))
    """

    __module__ = "spark_dl_ml.models"

    def __init__(self, encoder: nn.Module, normalize: bool = True) -> None:
        super().__init__()
        self.encoder, self.normalize = encoder, normalize

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **others: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **others)[0]
        mask = attention_mask.unsqueeze(-1).to(states.dtype)
        mean = (states * mask).sum(1) / mask.sum(1).clamp(min=1)
        return nn.functional.normalize(mean) if self.normalize else mean
