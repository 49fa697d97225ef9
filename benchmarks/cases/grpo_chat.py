"""The `grpo` case on real chats: unrelated requests, and long replies."""

from dataclasses import replace

from benchmarks.cases.grpo import Work, our_side, peer_side
from benchmarks.cases.long import requests
from benchmarks.cases.sft import DOLLY
from benchmarks.common import Setup, Side, source
from rlhf_nb.rewards import Reward

PROMPTS, NEW = 4, 128


def _words(prompts: list[str], replies: list[str]) -> list[float]:
    return [len(reply.split()) for reply in replies]


def _work() -> Work:
    return Work(
        rows=[{"prompt": text} for text in requests(PROMPTS)],
        written=["Yes.", "I do not know.", "It depends on what you need.", "I do not think so."],
        scorer=Reward(_words),
        new=NEW,
        max_length=512,
        micro_batch=8,
        peer_parts=16,
    )


def ours(setup: Setup) -> Side:
    return replace(our_side(setup, _work()), data=source(DOLLY), counted=False)


def peer(setup: Setup) -> Side:
    return peer_side(setup, _work())
