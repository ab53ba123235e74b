"""ResNet-50, BERT-base and a language model, with random weights: parts of `benchmarks.gpu`."""

import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, FloatType
from torch import nn

from benchmarks import generation, networks, pillow
from benchmarks.harness import race, report, timed
from spark_dl_ml import TextGenerator, TorchEstimator, TorchModel
from spark_dl_ml.preprocess import DecodeImages, Tokenize

DEVICE, PRECISIONS, WORDS, LONGEST = "cuda", ("fp32", "bf16"), 30_000, 256

Batches = Iterable[tuple[dict[str, torch.Tensor], torch.Tensor]]


def plain_rate(network: nn.Module, batches: Callable[[], Batches], precision: str | None) -> float:
    """Rows a second in a plain loop's second pass. It scores if `precision` is None."""
    network.to(DEVICE).train(bool(precision))
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=True)

    @torch.set_grad_enabled(bool(precision))
    def epoch() -> int:
        rows = 0
        for inputs, labels in batches():
            inputs = {name: each.to(DEVICE, non_blocking=True) for name, each in inputs.items()}
            with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"):
                output = network(**inputs)
                logits = getattr(output, "logits", output)
                loss = nn.functional.cross_entropy(logits, labels.to(DEVICE, non_blocking=True))
            if precision:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            rows += len(labels)
        torch.cuda.synchronize()
        return rows

    epoch()
    seconds, rows = timed(epoch)
    return rows / seconds


def compare_training(
    name: str, net: TorchEstimator, rows: DataFrame, plain: Any, resident: Any
) -> None:
    for precision in PRECISIONS:
        history = net.setParams(precision=precision, epochs=3, verbose=0).fit(rows).history[1:]
        ours = statistics.median(each["rows"] / each["seconds"] for each in history)
        report(f"{name}, a fit in {precision}", ours, "rows/s")
        report("  a plain loop", plain(precision), "rows/s")
        report("  on resident batches", bare := resident(precision), "rows/s")
        report("  ours / resident", 100 * ours / bare, "%", "at least 85")
        torch.cuda.empty_cache()


def compare_scoring(name: str, ours: DataFrame, theirs: DataFrame, resident: float) -> None:
    seconds, rows = race({"ours": ours, "theirs": theirs}, rounds=2, warm_up=1), ours.count()
    report(f"{name}, a transform", rows / seconds["ours"], "rows/s")
    report("  predict_batch_udf", rows / seconds["theirs"], "rows/s")
    report("  on resident batches", resident, "rows/s")


def images(spark: SparkSession, folder: str, tiny: bool) -> None:
    count, batch_size = (4, 2) if tiny else (8192, 256)
    build = partial(networks.ResNet50, (1,) if tiny else (3, 4, 6, 3))
    rows = pillow.dataframe(spark, f"{folder}/jpegs", files := pillow.jpegs(count))
    loader = pillow.loader(files, batch_size, DEVICE)
    x, y = (each.to(DEVICE) for each in next(iter(loader)))

    def plain(precision: str) -> float:
        return plain_rate(build(), lambda: (({"x": x}, y) for x, y in loader), precision)

    def resident(precision: str | None) -> float:
        batches = [({"x": x.to(memory_format=torch.channels_last)}, y)] * min(8, count)
        return plain_rate(build().to(memory_format=torch.channels_last), batches.copy, precision)

    shared = {"preprocess": DecodeImages(pillow.SIZE), "device": DEVICE}
    net = TorchEstimator(model=build, loss="cross_entropy", batchSize=batch_size, **shared)
    compare_training("ResNet-50", net, rows, plain, resident)
    ours = TorchModel(model=build(), **shared).transform(rows)
    compare_scoring("ResNet-50", ours, pillow.scored(rows, build, 64, DEVICE), resident(None))


def bert(layers: int) -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig(num_hidden_layers=layers))


def tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def texts(spark: SparkSession, folder: str, tiny: bool) -> None:
    """Their lengths are log-normal, with a median of 67 tokens."""
    count, batch_size, layers = (4, 2, 1) if tiny else (2048, 128, 12)
    random, build = np.random.default_rng(0), partial(bert, layers)
    lengths = random.lognormal(4.2, 0.8, count).clip(8, LONGEST).astype(int)
    written = [" ".join(f"w{n}" for n in random.integers(2, WORDS, each)) for each in lengths]
    rows = spark.createDataFrame([(t, len(t) % 2) for t in written], ["features", "label"])
    encode = partial(tokenizer(), padding=True, return_tensors="pt")

    def batches(stop: int = count // 2) -> Batches:
        for start in range(0, stop, batch_size):
            yield encode(written[start : start + batch_size]), torch.arange(batch_size) % 2

    def resident(precision: str | None) -> float:
        held = [(inputs.to(DEVICE), labels.to(DEVICE)) for inputs, labels in batches()]
        return plain_rate(build(), held.copy, precision)

    def load() -> Callable[[np.ndarray], np.ndarray]:
        network = build().eval().to(DEVICE)
        return torch.no_grad()(lambda t: network(**encode(list(t)).to(DEVICE)).logits.cpu().numpy())

    shared = {"preprocess": Tokenize(tokenizer(), LONGEST), "device": DEVICE}
    net = TorchEstimator(model=build(), loss="model", batchSize=batch_size, **shared)
    net.setLearningRate(1e-5)
    compare_training("BERT-base", net, rows, partial(plain_rate, build(), batches), resident)
    many = rows.crossJoin(spark.range(1 if tiny else 4)).repartition(2).cache()
    ours = TorchModel(model=build(), **shared).transform(many)
    theirs = predict_batch_udf(load, return_type=ArrayType(FloatType()), batch_size=batch_size)
    compare_scoring("BERT-base", ours, many.select(theirs("features")), resident(None))


def language_model(spark: SparkSession, folder: str, tiny: bool) -> None:
    """It has the shape of SmolLM2-135M. Where answers are to vary, one token in 20 ends them."""
    from transformers import LlamaConfig, LlamaForCausalLM

    count, layers, sizes = (4, 1, [2]) if tiny else (2048, 30, [256, 1024])
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=layers, num_key_value_heads=3, **shape)
    LlamaForCausalLM(config).bfloat16().save_pretrained(name := f"{folder}/llama")
    tokenizer().save_pretrained(name)
    random = np.random.default_rng(0)

    def words(length: Any) -> str:
        return "".join(f"w{n} " for n in random.integers(3, WORDS, length))

    def rows(before: str) -> DataFrame:
        prompts = [before + words(each) for each in random.integers(4, 40, count)]
        return spark.createDataFrame(zip(prompts), ["features"]).repartition(2).cache()

    writer = TextGenerator(model=name, device=DEVICE, chat=False, maxNewTokens=3 if tiny else 48)
    generation.compare("Greedy", writer, rows(""), sizes, "at least 1")
    writer.setGenerateParams({"do_sample": True})
    generation.compare("Sampling", writer, rows(""), sizes, "at least 1")
    writer.setGenerateParams({"do_sample": True, "eos_token_id": list(range(2, WORDS, 20))})
    generation.compare("A shared instruction", writer, rows(words(300)), sizes, "at least 1.5")
