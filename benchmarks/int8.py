"""Sentence embeddings with MiniLM, in floats and in 8 bits."""

from pydoc_data.topics import topics

import numpy as np
from transformers import AutoModel

from benchmarks.harness import race, report, session
from spark_dl_ml import TorchModel
from spark_dl_ml.models import TextEmbedder
from spark_dl_ml.preprocess import Tokenize

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    text = " ".join(" ".join(topics.values()).split())
    sentences = [(each,) for each in dict.fromkeys(text.split(". ")) if 40 < len(each) < 200][:1000]
    rows = session().createDataFrame(sentences, ["features"]).cache()
    model = TorchModel(model=TextEmbedder(AutoModel.from_pretrained(NAME)), device="cpu")
    model.setParams(preprocess=Tokenize(NAME), inferenceBatchSize=32)
    frames = {each: model.transform(rows, {model.precision: each}) for each in ("fp32", "int8")}
    seconds = race(frames, rounds=3, warm_up=1)
    for name, value in seconds.items():
        report(f"{len(sentences)} sentences in {name}", value, "s")
    report("int8 / fp32 in speed", seconds["fp32"] / seconds["int8"], "x", "at least 1.5")
    exact, coarse = (
        np.array([row.prediction for row in each.collect()]) for each in frames.values()
    )
    cosines = (exact * coarse).sum(axis=1)
    report("Mean cosine", cosines.mean(), "", "at least 0.98")
    report("Least cosine", cosines.min())


if __name__ == "__main__":
    main()
