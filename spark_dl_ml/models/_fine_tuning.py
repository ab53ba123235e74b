"""The networks that `HuggingFaceEstimator` trains: with a new head, and perhaps with adapters."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from spark_dl_ml._dependencies import require
from spark_dl_ml._network.builder import check_keywords
from spark_dl_ml.models._pretrained import OneLogit

Load = Callable[..., tuple[Any, list[str]]]
"""Takes settings for the config. Returns the network, and the weights that it did not come with."""
Lora = int | dict[str, Any] | None


def classifier(load: Load, lora: Lora, num_classes: int) -> Any:
    problem = "single_label_classification" if num_classes > 1 else "regression"
    names = dict(enumerate(map(str, range(num_classes))))
    network, missing = load(id2label=names, problem_type=problem, ignore_mismatched_sizes=True)
    # A head that happens to have the right size still belongs to other classes.
    nn.init.normal_(_last_layer(network.float()).weight, std=0.02)
    if (bias := _last_layer(network).bias) is not None:
        nn.init.zeros_(bias)
    if not lora:
        return network
    new = {name.rpartition(".")[0] for name in missing if name.endswith(".weight")}
    heads = {name for name, each in network.named_children() if each is not network.base_model}
    heads = {name for name in heads if [*network.get_submodule(name).parameters()]}
    new = {name for name in new if name.partition(".")[0] not in heads}
    return _with_adapters(network, lora, modules_to_save=sorted(heads | new))


def regressor(load: Load, lora: Lora, data_summary: dict[str, Any]) -> nn.Module:
    """The network's own output is standardized, whatever the label's unit."""
    (label,), scale = data_summary["labels"], nn.Linear(1, 1).requires_grad_(False)
    network = classifier(load, lora, 1)
    mean, std = label["mean"][0], label["std"][0]
    if _last_layer(network).bias is None:  # Only a bias can take over the mean.
        mean, std = 0, math.hypot(mean, std)
    scale.weight.fill_(std or 1)
    scale.bias.fill_(mean)
    return OneLogit(network, 0, scale)


def language_model(load: Callable[[], Any], lora: Lora) -> Any:
    network = load()
    # Unlike an attribute of a tensor, the config comes back from the workers.
    network.config.stored_as = str(network.dtype).removeprefix("torch.")
    task = "SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM"
    return _with_adapters(network.float(), lora, task_type=task) if lora else network.float()


def with_frozen_as_stored(network: Any) -> Any:
    """Give the weights that did not train the type that they came in, where that loses nothing."""
    dtype = getattr(torch, vars(network.config).pop("stored_as"))
    for weight in (each for each in network.parameters() if not each.requires_grad):
        if torch.equal(weight.to(dtype).float(), weight):
            weight.data = weight.data.to(dtype)
    return network


def _with_adapters(network: Any, lora: Lora, **usual: Any) -> Any:
    require("peft", "lora")
    from peft import LoraConfig, get_peft_model

    given: dict[str, Any] = lora if isinstance(lora, dict) else {"r": lora}
    usual |= {"lora_alpha": 2 * given.get("r", 8), "target_modules": "all-linear"}
    below = network.base_model.modules()
    if not any(isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D" for each in below):
        convolutions = (pair for pair in network.named_modules() if isinstance(pair[1], nn.Conv2d))
        usual["target_modules"] = [name for name, each in convolutions if each.groups == 1]
    usual["fan_in_fan_out"] = any(type(each).__name__ == "Conv1D" for each in network.modules())
    kept = [*usual.get("modules_to_save", ()), *(given.get("modules_to_save") or ())]
    usual |= given | {"modules_to_save": kept or None}
    check_keywords("lora", usual, LoraConfig)
    return get_peft_model(network, LoraConfig(**usual))


@torch.no_grad()
def merged(trained: Any, names: Sequence[str] | None) -> Any:
    """Return a plain model of transformers, with the adapters and the label's scale merged in."""
    network = trained.classifier if isinstance(trained, OneLogit) else trained
    if hasattr(network, "merge_and_unload"):
        network = network.merge_and_unload().requires_grad_()
    if isinstance(trained, OneLogit):
        last, scale = _last_layer(network), trained.activation
        last.weight *= scale.weight
        if last.bias is not None:
            last.bias.copy_(scale(last.bias))
    network.config.id2label = dict(enumerate(names or ["value"]))
    network.config.label2id = {name: index for index, name in network.config.id2label.items()}
    return network


def _last_layer(network: nn.Module) -> Any:
    return [each for each in network.modules() if isinstance(each, nn.Linear)][-1]
