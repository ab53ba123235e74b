"""Tiny Hugging Face models with random weights, for the hub's tokenizers or a small one."""

import copy
from functools import cache

import tokenizers
import torch
import transformers

GPT2, T5, BERT = (
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
)
TEXTS = [
    "The soup was cold and the waiter rude.",
    "What a lovely evening!",
    "No",
    "Crème brûlée to die for, and the best view of the harbour that money can buy.",
    "Never again.",
    "We came for lunch and stayed until they closed.",
    "Fine.",
]


def with_lora():
    import peft

    torch.manual_seed(0)
    still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, initializer_range=0.5, **still)
    lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def bert(kind, **settings):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return getattr(transformers, f"BertFor{kind}")(
        transformers.BertConfig(**sizes, **still, **settings)
    )


SMALL_VOCABULARY = 320


@cache
def _small_definition():
    learned = tokenizers.ByteLevelBPETokenizer()
    learned.train_from_iterator(
        TEXTS, SMALL_VOCABULARY, 1, show_progress=False, special_tokens=["<pad>", "<s>", "</s>"]
    )
    return learned.to_str()


def small_tokenizer(template=None, **settings):
    """Like GPT-2's, but quick to copy. `template` adds special tokens, as "<s> $A" does."""
    backend = tokenizers.Tokenizer.from_str(_small_definition())
    if template:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=[("<s>", 1), ("</s>", 2)]
        )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special | settings)


def small_gpt2(kind, **settings):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 64, "initializer_range": 0.5}
    still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"vocab_size": SMALL_VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    name = f"GPT2For{kind}" if kind.endswith("Classification") else f"GPT2{kind}"
    config = transformers.GPT2Config(**sizes | still | tokens | settings)
    return getattr(transformers, name)(config).eval()


def small_bert(kind, **settings):
    return bert(kind, vocab_size=SMALL_VOCABULARY, initializer_range=0.5, **settings).eval()


def plainly(network, batches, rate=0.1, epochs=2):
    """SGD on the model's own loss. Returns the trained copy, and each step's loss."""
    network, losses = copy.deepcopy(network).train(), []
    optimizer = torch.optim.SGD(network.parameters(), rate)
    for batch in batches * epochs:
        optimizer.zero_grad()
        losses.append(network(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    return network.eval(), [each.item() for each in losses]


def alone(network, tokenizer, prompt, **options):
    tokens = tokenizer(prompt, return_tensors="pt")
    written = network.generate(**tokens, pad_token_id=tokenizer.pad_token_id, **options)[0]
    start = 0 if network.config.is_encoder_decoder else tokens["input_ids"].shape[1]
    return tokenizer.decode(
        written[start:], skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
