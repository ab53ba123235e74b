"""`TextGenerator` against `generate` on sorted batches in a pandas UDF, and its JSON."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StringType

from benchmarks.harness import race, report, session
from benchmarks.texts import paragraphs
from spark_dl_ml import TextGenerator

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = (
    "You are given the beginning of a paragraph from a software licence. Say in one short sentence "
    "what it is about. Use plain words, do not quote it, and do not give any legal advice. If it "
    "is only a heading or an address, say just that. The paragraph begins: "
)
SCHEMA = "topic string, permits boolean, details struct<year: int, day: date>"


def generating(
    name: str, device: str, chat: bool, options: dict[str, Any], batch_size: int
) -> Callable[[np.ndarray], np.ndarray]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    network = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)

    def predict(texts: np.ndarray) -> np.ndarray:
        prompts = [render([{"role": "user", "content": t}]) if chat else t for t in texts]
        order = np.argsort(list(map(len, tokenizer(prompts).input_ids)))
        result = np.empty(len(texts), object)
        for start in range(0, len(texts), batch_size):
            rows = order[start : start + batch_size]
            batch = tokenizer([prompts[row] for row in rows], padding=True, return_tensors="pt")
            new = network.generate(**batch.to(device), **options)[:, batch.input_ids.shape[1] :]
            result[rows] = tokenizer.batch_decode(new, skip_special_tokens=True)
        return result

    return predict


def compare(
    what: str, writer: TextGenerator, rows: DataFrame, sizes: list[int], aim: str, rounds: int = 3
) -> None:
    """`writer` has `model`, `device` and `chat` set."""
    options = {"do_sample": False, "max_new_tokens": writer.getMaxNewTokens()}
    settings = writer.getOrDefault("model"), writer.getDevice(), writer.getChat()
    frames = {"transform": writer.transform(rows)}
    for size in sizes:
        load = partial(generating, *settings, options | writer.getGenerateParams(), size)
        udf = predict_batch_udf(load, return_type=StringType(), batch_size=10_000)
        frames[f"the UDF, in batches of {size}"] = rows.select(udf("features").alias("prediction"))
    seconds = race(frames, rounds=rounds, warm_up=1)
    for label, value in seconds.items():
        report(f"{what}: {label}", value, "s")
    own, *others = seconds.values()
    report("The best of those / transform", min(others) / own, "x", aim)


def beginnings(spark: SparkSession, count: int, before: str = "") -> DataFrame:
    texts = (before + " ".join(each.split()[: 4 + len(each) % 16]) for each in paragraphs()[:count])
    return spark.createDataFrame(zip(texts), ["features"]).cache()


def speed(spark: SparkSession) -> None:
    writer = TextGenerator(model=NAME, device="cpu", chat=False, maxNewTokens=12)
    compare("Greedy", writer, rows := beginnings(spark, 128), [32, 64], "at least 1", rounds=2)
    sampler = writer.copy().setGenerateParams({"do_sample": True})
    compare("Sampling", sampler, rows, [32, 64], "at least 1", rounds=2)
    writer.setParams(chat=True, maxNewTokens=40)
    rows = beginnings(spark, 48, INSTRUCTION)
    compare("A shared instruction", writer, rows, [12, 24], "at least 1.5", rounds=2)


def parsing(spark: SparkSession) -> None:
    writer = TextGenerator(
        model=NAME, promptTemplate="Describe as JSON: {features}", maxNewTokens=56
    )
    writer.setParams(outputSchema=SCHEMA, handleInvalid="keep", errorCol="why")
    found = writer.transform(beginnings(spark, 200)).toPandas()
    report("Answers that were cut short", cut := sum("cut short" in str(why) for why in found.why))
    report("Answers that parse", found.details.notna().sum(), "", str(len(found) - cut))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "parsing"]:
        {"speed": speed, "parsing": parsing}[part](session())
