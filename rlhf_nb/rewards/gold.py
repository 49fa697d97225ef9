"""The gold judge, which stands in for people. Nothing trains on its scores."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from rlhf_nb.models.download import fetch
from rlhf_nb.models.hardware import choose_hardware
from rlhf_nb.rewards.base import Reward
from rlhf_nb.rewards.similarity import Embedder, relevance
from rlhf_nb.runs.settings import GOLD_MODELS

_WARM = (
    r"!|\b(sorry|apolog\w+|thank\w*|glad\w*|happ(y|ily)|love\w*|welcome|help|let me|let's|i'll"
    r"|we'll|i've|together|for you|of course)\b"
)
_CURT = (
    r"\b(should\w*|probably|already|next time|yourself|properly|not|isn't|don't|didn't|if|try"
    r"|read|like everyone)\b"
)


@dataclass(frozen=True)
class GoldJudge:
    warmth: Reward
    relevance: Reward


def gold_judge(kind: str = "models") -> GoldJudge:
    """Two pretrained `models`, or `rules`: word lists and word overlap, which need no download."""
    if kind == "rules":
        return GoldJudge(Reward(_warm_words, "warmth"), relevance(Embedder("words")))
    return GoldJudge(_warmth_model(), relevance(Embedder(GOLD_MODELS["relevance"])))


def _warm_words(prompts: list[str], replies: list[str]) -> Tensor:
    counts = [len(re.findall(_WARM, r, re.I)) - len(re.findall(_CURT, r, re.I)) for r in replies]
    return (torch.tensor(counts) - 0.5).sigmoid()


def _warmth_model() -> Reward:
    """The probability of `caring` against `rude` as the first word of the model's answer."""
    folder, device = fetch(GOLD_MODELS["warmth"]), choose_hardware().device
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).to(device).eval()
    answers = [tokenizer(word)["input_ids"][0] for word in ("caring", "rude")]

    def warmth(prompts: list[str], replies: list[str]) -> list[float]:
        distinct = sorted(dict.fromkeys(replies), key=len)
        scores: dict[str, float] = {}
        for start in range(0, len(distinct), 32):
            part = distinct[start : start + 32]
            texts = [f'"{reply[:1500]}"\nIs the speaker caring or rude?' for reply in part]
            batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
            first = torch.full((len(part), 1), model.config.decoder_start_token_id, device=device)
            logits = model(**batch, decoder_input_ids=first, use_cache=False).logits[:, 0, answers]
            scores.update(zip(part, logits.softmax(dim=-1)[:, 0].tolist(), strict=True))
        return [scores[reply] for reply in replies]

    return Reward(warmth, "warmth")
