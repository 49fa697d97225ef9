"""The published architectures, built small and pretrained for a few seconds on the course's text."""

import hashlib
import random
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as hf
from filelock import FileLock
from huggingface_hub import cached_assets_path

from rlhf_nb.errors import InputError, nearest
from rlhf_nb.records import read_jsonl
from rlhf_nb.runs.course import data_file

_DECODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _DECODER | {"intermediate_size": 128, "num_key_value_heads": 2},
    "gpt_neox": _DECODER | {"intermediate_size": 128},
    "bloom": _DECODER,
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
}


def tiny_model(architecture: str) -> Path:
    """The model's folder in the Hugging Face cache. It is built on first use."""
    if architecture not in _CONFIGS:
        raise InputError(
            f"No tiny:{architecture}. Did you mean tiny:{nearest(architecture, _CONFIGS)}?"
        )
    data = data_file("support_desk.jsonl")
    recipe = hashlib.sha256(Path(__file__).read_bytes() + data.read_bytes()).hexdigest()[:12]
    folder = cached_assets_path("rlhf-nb", "tiny", recipe) / architecture
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            rows = [row for row in read_jsonl(data) if row["split"] == "train"]
            texts = [
                f"Customer: {r['message']}\nAgent: {r[tone]}"
                for r in rows
                for tone in ("warm", "curt")
            ]
            draft = Path(tempfile.mkdtemp(dir=folder.parent))
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.manual_seed(0)
                for part in _build(architecture, texts):
                    part.save_pretrained(draft)
            draft.rename(folder)
    return folder


def _build(architecture: str, texts: list[str]) -> tuple[Any, Any]:
    tokenizer = _tokenizer(texts, bos=architecture == "llama")
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "vocab_size": len(tokenizer)}
    config = hf.AutoConfig.for_model(architecture, **_CONFIGS[architecture], **ids)
    if config.is_encoder_decoder:
        return hf.AutoModelForSeq2SeqLM.from_config(config), tokenizer
    model = hf.AutoModelForCausalLM.from_config(config)
    optimiser, shuffler = torch.optim.AdamW(model.parameters(), lr=4e-3), random.Random(0)
    for _ in range(250):
        batch = tokenizer(
            [t + "</s>" for t in shuffler.sample(texts, 16)], padding=True, return_tensors="pt"
        )
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(
            batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels
        ).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model, tokenizer


def _tokenizer(texts: list[str], bos: bool) -> Any:
    """Byte-level BPE, so that any text can be encoded."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    words = ["yes", "no", "Yes", "No", "Is the reply warm kind friendly rude curt cold?"] * 50
    specials = ["<pad>", "<s>", "</s>"]
    bpe.train_from_iterator(texts + words, 1500, special_tokens=specials, show_progress=False)
    core = tokenizers.Tokenizer.from_str(bpe.to_str())
    if bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
