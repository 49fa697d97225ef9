import math
from dataclasses import replace

import pytest
import torch

from rlhf_nb.errors import InputError
from rlhf_nb.maths import reinforce_advantages
from rlhf_nb.methods import Optimiser
from rlhf_nb.methods.dpo import dpo, with_reference
from rlhf_nb.methods.grpo import GRPOConfig, grpo
from rlhf_nb.models import LanguageModel, Loading, Sampling
from rlhf_nb.rewards import Reward

CONFIG = GRPOConfig(Sampling(8), samples_per_prompt=4)


@pytest.fixture(scope="module")
def pairs(base, rows):
    written = [row | {"chosen": row["reply"], "rejected": "No."} for row in rows]
    return with_reference(base, base.encode_pairs(written))


@pytest.mark.parametrize("name", ["tiny:llama", "tiny:bloom", "tiny:gpt_neox"])
def test_a_kept_trunk_changes_no_log_probability_and_is_what_gets_used(name, rows):
    start = LanguageModel.load(name, Loading("float32", template="desk"))
    policy, plain = start.with_top_blocks(1), start.encode(rows)
    kept = start.with_trunks(plain, 1)
    torch.testing.assert_close(policy.logprobs(kept), policy.logprobs(plain))
    kept[1].trunk.states.zero_()
    assert not torch.allclose(policy.logprobs(kept), policy.logprobs(plain))


def test_offline_dpo_starts_at_log_2_and_widens_the_margin(base, pairs):
    policy = base.with_lora(4, 8)
    first, *_, last = dpo(policy, [pairs] * 6, Optimiser(policy, 3e-3))
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert first["chosen_shift"] == pytest.approx(0, abs=1e-4)
    assert last["loss"] < 0.65 and last["accuracy"] == 1


def test_the_likelihood_term_raises_the_chosen_replies(base, pairs):
    shifts = []
    for weight in (0, 1):
        policy = base.with_lora(4, 8)
        *_, last = dpo(policy, [pairs] * 6, Optimiser(policy, 3e-3), chosen_weight=weight)
        shifts.append(last["chosen_shift"])
    assert shifts[1] > max(shifts[0], 0)


def test_both_sides_of_an_overlong_pair_keep_the_same_prompt():
    model = LanguageModel.load("tiny:llama", Loading("float32", template="desk", max_length=24))
    row = {"prompt": "Where is my parcel? " * 9, "chosen": "Sorry! " * 20, "rejected": "No."}
    chosen, rejected = model.encode_pairs([row])
    assert chosen.prompt_ids == rejected.prompt_ids and rejected.finished and not chosen.finished
    assert len(chosen.prompt_ids + chosen.reply_ids) == 24


def test_offline_dpo_is_the_same_in_micro_batches(base, pairs, same_in_micro_batches):
    same_in_micro_batches(
        lambda: base.with_lora(4, 8),
        lambda policy, optimiser: list(dpo(policy, [pairs] * 2, optimiser, chosen_weight=1)),
    )


@pytest.mark.parametrize(
    "options", [{}, {"beta": 0.1, "epochs": 2}, {"beta": 0.1, "kl_in_score": True}]
)
def test_grpo_is_the_same_in_micro_batches(base, rows, letters, same_in_micro_batches, options):
    def train(policy, optimiser):
        torch.manual_seed(0)
        return list(grpo(policy, base, letters, [rows] * 2, optimiser, replace(CONFIG, **options)))

    same_in_micro_batches(lambda: base.with_lora(4, 8), train)


@pytest.mark.parametrize("score", [0.0, 0.1, 1e4 / 3])
def test_groups_that_score_alike_move_no_weight(base, rows, score):
    policy, constant = base.with_lora(4, 8), Reward(lambda _, replies: [score] * len(replies))
    optimiser, config = Optimiser(policy, 0.1), replace(CONFIG, samples_per_prompt=7)
    before = {name: weight.clone() for name, weight in optimiser.weights.items()}
    [stats] = grpo(policy, base, constant, [rows], optimiser, config)
    assert stats["silent"] == 1 and stats["loss"] == 0
    assert all(torch.equal(before[name], weight) for name, weight in optimiser.weights.items())


def test_without_a_baseline_groups_that_score_alike_still_push(base, rows):
    policy, ones = base.with_lora(4, 8), Reward(lambda _, replies: [1.0] * len(replies))
    [stats] = grpo(
        policy, base, ones, [rows], Optimiser(policy, 0.1), CONFIG, advantage=reinforce_advantages
    )
    assert stats["loss"] == pytest.approx(-1)


def test_grpo_logs_the_entropy_of_the_replies_that_it_sampled(base, rows, letters):
    policy = base.with_lora(4, 8)
    torch.manual_seed(0)
    samples = policy.sample(rows, CONFIG.sampling, CONFIG.samples_per_prompt)
    entropy = -(policy.logprobs(samples) * samples.mask).sum(dim=1).mean().item()
    optimiser = Optimiser(policy, 0.1)
    torch.manual_seed(0)
    [stats] = grpo(policy, base, letters, [rows], optimiser, CONFIG)
    assert stats["entropy"] == pytest.approx(entropy, abs=1e-3)


def test_grpo_refuses_to_score_another_distribution_than_it_samples():
    with pytest.raises(InputError, match="top_k"):
        GRPOConfig(Sampling(top_p=0.9))
