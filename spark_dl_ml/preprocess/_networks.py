"""What a Hugging Face network needs of its tokens, as changes to an `Encoder`."""

from typing import Any

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.positions import virtual_tokens


def embedder_in(network: Any) -> Any:
    return next(iter(_layers(network, "TextEmbedder")), None)


def padding(network: Any, pad_id: int) -> dict[str, Any]:
    """Choose the padding that leaves each row's output as it is alone.

    Padding on the left moves a text to other positions. A network of the user's may count on it.
    """
    if not (classifiers := _classifiers(network)):
        return {"pad_side": "right"} if embedder_in(network) else {}
    if getattr(classifiers[0].config, "summary_type", None) == "last":  # As XLNet does.
        return {"pad_side": "left"}
    changes: dict[str, Any] = {"pad_side": "right", "fills_empty": True}
    for config in (each.config.get_text_config() for each in _decoders(network)):
        changes["pad_id"] = config.pad_token_id
        if config.pad_token_id not in range(config.vocab_size):
            raise ConfigError(
                "The classifier finds the end of a text by its config.pad_token_id, which is "
                f"{config.pad_token_id}. Set model.config.pad_token_id = {pad_id}."
            )
    return changes


def takes_padding(network: Any) -> bool:
    """Prompt tuning gives a decoder's classifier no ids, so it reads the very last position."""
    tuned = (each for each in _layers(network, "PeftModel") if virtual_tokens(each))
    return not any(
        _decoders(each) and each.active_peft_config.peft_type != "PREFIX_TUNING" for each in tuned
    )


def _classifiers(network: Any) -> list[Any]:
    found = _layers(network, "ForSequenceClassification", "ForTokenClassification")
    return [each for each in found if hasattr(each, "config")]


def _decoders(network: Any) -> list[Any]:
    """Find the classifiers that score a text's last token."""
    found = _layers(network, "ForSequenceClassification")
    return [each for each in found if hasattr(each, "score") and hasattr(each, "config")]


def _layers(network: Any, *endings: str) -> list[Any]:
    """Find layers by how the name of their class ends, which is where transformers has the task."""
    layers = network.modules() if hasattr(network, "modules") else ()
    return [
        each for each in layers if any(c.__name__.endswith(endings) for c in type(each).__mro__)
    ]
