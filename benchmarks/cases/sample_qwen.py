"""The `sample` case on Qwen2, which stands for the architectures other than Llama."""

from dataclasses import replace

import torch
import transformers as hf

from benchmarks.cases import sample
from benchmarks.common import Setup, Side
from rlhf_nb.models.download import fetch

COPIED = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads tie_word_embeddings bos_token_id eos_token_id"
).split()


def _with_qwen(setup: Setup) -> Setup:
    """Random weights, in the usual model's sizes and with its tokenizer. Both sides read them."""
    folder, usual = setup.scratch / "qwen", fetch(setup.model)
    if not folder.is_dir():
        sizes = hf.AutoConfig.from_pretrained(usual)
        config = hf.Qwen2Config(**{name: getattr(sizes, name) for name in COPIED})
        torch.manual_seed(0)
        hf.logging.disable_progress_bar()
        hf.Qwen2ForCausalLM(config).save_pretrained(folder)
        hf.AutoTokenizer.from_pretrained(usual).save_pretrained(folder)
    return replace(setup, full_size=str(folder), tiny_size=str(folder))


def ours(setup: Setup) -> Side:
    return sample.ours(_with_qwen(setup))


def peer(setup: Setup) -> Side:
    return sample.peer(_with_qwen(setup))
