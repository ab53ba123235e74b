"""Embedding and fine-tuning on texts of mixed length, with all-MiniLM-L6-v2."""

import copy
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import SparkSession
from pyspark.sql.types import ArrayType, FloatType
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness import alternate, race, report, session, timed
from spark_dl_ml import TorchEstimator, TorchModel
from spark_dl_ml.models import TextEmbedder
from spark_dl_ml.preprocess import Tokenize

NAME, LENGTH, BATCH_SIZE, RATE = "sentence-transformers/all-MiniLM-L6-v2", 256, 32, 0.01


def paragraphs() -> list[str]:
    """Those of the licences that Debian ships, shuffled."""
    files = (each for each in Path("/usr/share/common-licenses").iterdir() if not each.is_symlink())
    found = (" ".join(p.split()) for file in sorted(files) for p in file.read_text().split("\n\n"))
    random.Random(0).shuffle(texts := list(filter(None, found)))
    return texts


def embedding(spark: SparkSession) -> None:
    def load() -> Callable[[np.ndarray], np.ndarray]:
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(1)
        model = SentenceTransformer(NAME, device="cpu")
        return lambda texts: model.encode(list(texts))

    rows = spark.createDataFrame([(each,) for each in paragraphs()], ["features"]).cache()
    model = TorchModel(model=TextEmbedder(AutoModel.from_pretrained(NAME)), device="cpu")
    # A whole partition in one call, so that it can sort them all.
    encode = predict_batch_udf(load, return_type=ArrayType(FloatType()), batch_size=10_000)
    frames = {
        "transform": model.setPreprocess(Tokenize(NAME, LENGTH)).transform(rows),
        "predict_batch_udf": rows.withColumn("prediction", encode("features")),
    }
    ours, theirs = (np.array([r.prediction for r in each.collect()]) for each in frames.values())
    report(f"Largest difference in {len(ours)} embeddings", np.abs(ours - theirs).max())
    seconds = race(frames, rounds=5, warm_up=0)
    for name, value in seconds.items():
        report(f"Embedding: {name}", value, "s")
    ratio = seconds["predict_batch_udf"] / seconds["transform"]
    report("predict_batch_udf / transform", ratio, "x", "at least 1.2")


def fine_tuning(spark: SparkSession) -> None:
    """An epoch on both cores, without dropout, so that the weights can be compared."""
    texts, tokenizer = paragraphs()[: 2 * BATCH_SIZE], AutoTokenizer.from_pretrained(NAME)
    labels = [len(each) % 2 for each in texts]
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    network, trained = AutoModelForSequenceClassification.from_pretrained(NAME, **still), {}
    rows = spark.createDataFrame(list(zip(texts, labels, strict=True)), ["features", "label"])
    net = TorchEstimator(model=network, loss="model", preprocess=Tokenize(NAME, LENGTH), epochs=1)
    net.setParams(optimizer="sgd", learningRate=RATE, batchSize=BATCH_SIZE, shuffle=False)

    def ours() -> float:
        model = net.setParams(device="cpu", verbose=0).fit(rows)
        trained["ours"] = model.getModel()
        return model.history[0]["seconds"]

    def epoch(model: torch.nn.Module) -> None:
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        encode = partial(tokenizer, padding=True, truncation=True, max_length=LENGTH)
        for part in (slice(n, n + BATCH_SIZE) for n in range(0, len(texts), BATCH_SIZE)):
            optimizer.zero_grad()
            inputs = encode(texts[part], return_tensors="pt")
            model(**inputs, labels=torch.tensor(labels[part])).loss.backward()
            optimizer.step()

    def plain() -> float:
        trained["plain"] = copy.deepcopy(network).train()
        return timed(lambda: epoch(trained["plain"]))[0]

    own, theirs = alternate(ours, plain)
    report("Fine-tuning: an epoch", own, "s")
    report("Fine-tuning: an epoch of the plain loop", theirs, "s")
    report("Plain loop / ours", theirs / own, "x", "at least 1.5")
    pairs = zip(*(each.parameters() for each in trained.values()), strict=True)
    report("Largest difference in the weights", max((a - b).abs().max().item() for a, b in pairs))


if __name__ == "__main__":
    embedding(session())
    fine_tuning(session())
