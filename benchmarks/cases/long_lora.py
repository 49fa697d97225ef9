"""The `long` case with a LoRA adapter that is not merged, as in a policy that is being trained."""

import peft

from benchmarks.cases.long import MAX_LENGTH, our_side, peer_side
from benchmarks.common import Endless, Setup, Side, as_if_trained, lora

RANK = 16
ALPHA = 256  # large, so that the adapter changes the greedy tokens that are checked


def ours(setup: Setup) -> Side:
    policy = setup.chat().ours(MAX_LENGTH, Endless).with_lora(RANK, ALPHA)
    as_if_trained(policy.model)
    return our_side(setup, policy)


def peer(setup: Setup) -> Side:
    policy = peft.get_peft_model(setup.chat().plain(), lora(RANK, ALPHA)).eval()
    as_if_trained(policy)
    return peer_side(setup, policy, f"generate, PEFT {peft.__version__}")
