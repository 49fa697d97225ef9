"""Long replies to unrelated prompts, as in real chats, against transformers' `generate`."""

from typing import Any

import transformers as hf
from torch import Tensor

from benchmarks.cases.sft import DOLLY
from benchmarks.common import Endless, Setup, Side, desk, padded, source, spread
from rlhf_nb.models import LanguageModel, Sampling
from rlhf_nb.records import read_rows

NEW, CHECKED, TEMPERATURE, MAX_LENGTH = 256, 64, 0.7, 512


def requests(count: int) -> list[str]:
    own = ({"prompt": row["message"]} for row in desk())
    rows = read_rows(DOLLY, "replies") if DOLLY.is_file() else own
    return [row["prompt"] for row in spread(({"prompt": r["prompt"]} for r in rows), count)]


def our_side(setup: Setup, model: LanguageModel, checked: int = CHECKED) -> Side:
    prompts = requests(setup.batch)

    def check() -> dict[str, Tensor]:
        samples = model.sample(requests(2), Sampling(checked, 0))
        return {"greedy tokens": samples.tokens.float()}

    def run() -> int:
        sampling = Sampling(NEW, TEMPERATURE, batch_size=setup.batch)
        return int(model.sample(prompts, sampling).mask.sum())

    return Side(check, run, data=source(DOLLY), counted=False)


def peer_side(setup: Setup, model: Any, tool: str) -> Side:
    codec = setup.chat().codec(MAX_LENGTH)
    model.generation_config.eos_token_id, pad = None, codec.tokenizer.pad_token_id
    texts = {count: requests(count) for count in (2, setup.batch)}

    def generate(count: int, new: int, **how: object) -> Tensor:
        prompts = [codec.encode_prompt(text, new) for text in texts[count]]
        inputs = padded(prompts, pad, "left", setup.device)
        return model.generate(**inputs, max_new_tokens=new, pad_token_id=pad, **how)[:, -new:]

    def check() -> dict[str, Tensor]:
        return {"greedy tokens": generate(2, CHECKED, do_sample=False).float()}

    def run() -> int:
        return generate(setup.batch, NEW, do_sample=True, temperature=TEMPERATURE, top_k=0).numel()

    return Side(check, run, tool)


def ours(setup: Setup) -> Side:
    return our_side(setup, setup.chat().ours(MAX_LENGTH, Endless))


def peer(setup: Setup) -> Side:
    return peer_side(setup, setup.chat().plain(), f"generate, transformers {hf.__version__}")
