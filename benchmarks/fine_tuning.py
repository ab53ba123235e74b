"""The accuracy of `HuggingFaceEstimator` and of transformers' `Trainer`, each at its defaults."""

import io
import random
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from pyspark.sql import SparkSession

from benchmarks import fashion
from benchmarks.harness import report, session, timed
from benchmarks.texts import NAME
from spark_dl_ml import HuggingFaceEstimator

FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ["art", "computers", "law", "politics", "science", "work"]
TRAINING_ROWS, TEST_ROWS, SIDE = 1200, 2000, 56

Rows = list[tuple[Any, int]]


def compare(
    spark: SparkSession, name: str, train: Rows, test: Rows, auto: Any, encode: Callable[..., Any]
) -> None:
    def ours() -> float:
        frames = [spark.createDataFrame(each, ["features", "label"]) for each in (train, test)]
        model = HuggingFaceEstimator(model=name, verbose=0).fit(frames[0])
        return model.transform(frames[1]).where("prediction = label").count() / len(test)

    def collate(rows: Rows) -> Any:
        cells, labels = zip(*rows, strict=True)
        return {**encode(list(cells)), "labels": torch.tensor(labels)}

    def theirs() -> float:
        transformers.set_seed(0)
        network = auto.from_pretrained(name, num_labels=len({label for _, label in train}))
        quiet = {"save_strategy": "no", "report_to": "none", "remove_unused_columns": False}
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **quiet)
            trainer = transformers.Trainer(network, arguments, collate, train)
            trainer.train()
            scored = trainer.predict(test)
        return float(np.mean(scored.predictions.argmax(1) == scored.label_ids))

    for who, run in (("HuggingFaceEstimator", ours), ("Trainer", theirs)):
        seconds, accuracy = timed(run)
        report(f"{who}, in {seconds:.0f} s: accuracy", 100 * accuracy, "%")


def texts(spark: SparkSession) -> None:
    if not FORTUNES.exists():
        raise SystemExit("Install Debian's package fortunes.")
    rows = [
        (" ".join(text.split())[:300], label)
        for label, topic in enumerate(TOPICS)
        for text in (FORTUNES / topic).read_text().split("\n%\n")[:-1]
    ]
    random.Random(0).shuffle(rows)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    encode = partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    train, test = rows[:TRAINING_ROWS], rows[-TEST_ROWS:]
    compare(spark, NAME, train, test, transformers.AutoModelForSequenceClassification, encode)


def images(spark: SparkSession) -> None:
    def files(split: str, count: int) -> Rows:
        rows = []
        for pixels, label in zip(*(each[:count] for each in fashion.arrays(split)), strict=True):
            Image.fromarray(pixels.reshape(28, 28)).save(file := io.BytesIO(), "PNG")
            rows.append((file.getvalue(), int(label)))
        return rows

    def encode(cells: list[bytes]) -> Any:
        opened = [Image.open(io.BytesIO(each)).convert("RGB") for each in cells]
        return processor(opened, return_tensors="pt")

    name, sizes = "facebook/dinov2-small", {"height": SIDE, "width": SIDE}
    processor = transformers.AutoImageProcessor.from_pretrained(
        name, size={"shortest_edge": SIDE}, crop_size=sizes
    )
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        transformers.AutoModel.from_pretrained(name).save_pretrained(folder)
        train, test = files("train", TRAINING_ROWS), files("t10k", TEST_ROWS)
        compare(spark, folder, train, test, transformers.AutoModelForImageClassification, encode)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["texts", "images"]:
        print(part.capitalize())
        {"texts": texts, "images": images}[part](session())
