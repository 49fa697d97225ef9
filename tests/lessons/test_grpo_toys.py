"""Lesson 07's table policies, and its variants of the loss against TRL's."""

import huggingface_hub
import pytest
import torch
import trl
from datasets import Dataset

from rlhf_nb.maths import group_advantages, grpo_loss
from rlhf_nb.recipes.grpo import toys
from tests.lessons.test_trl_scripts import save_toy_model

LOGITS = torch.tensor([0.3, -0.5, 0.1, 0.8])
SCORES, LENGTHS = torch.tensor([1.0, 1, 0, 0]), torch.tensor([1, 5, 1, 5])


def test_with_no_division_the_expected_step_is_the_gradient_of_the_mean_reward():
    logits = LOGITS.clone().requires_grad_()
    [gradient] = torch.autograd.grad(logits.softmax(dim=0) @ SCORES, logits)
    step = toys.expected_step(LOGITS, SCORES, LENGTHS, 4, by_deviation=False, by_length=False)
    torch.testing.assert_close(step, gradient * 3 / 4)


def test_with_both_divisions_it_is_the_mean_step_of_grpos_loss_on_samples():
    logits, generator = LOGITS.clone().requires_grad_(), torch.Generator().manual_seed(0)
    drawn = torch.multinomial(LOGITS.softmax(dim=0), 80_000, True, generator=generator)
    logprobs = torch.nn.functional.pad(logits.log_softmax(dim=0)[drawn, None], (0, 4))
    advantages = group_advantages(SCORES[drawn].view(-1, 4)).flatten()
    mask = torch.arange(5) < LENGTHS[drawn, None]
    grpo_loss(logprobs, logprobs.detach(), advantages, mask).backward()
    step = toys.expected_step(LOGITS, SCORES, LENGTHS, 4, by_deviation=True, by_length=True)
    torch.testing.assert_close(step, -logits.grad, atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"high": 0.28}, {"epsilon_high": 0.28}),
        ({"token_level": True}, {"loss_type": "dapo"}),
        ({"sequence_ratio": True}, {"importance_sampling_level": "sequence"}),
    ],
)
def test_each_variant_has_trls_loss_and_gradient(ours, theirs, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # and so no telemetry
    save_toy_model(tmp_path, "'a b c d'")
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    config = trl.GRPOConfig(str(tmp_path), **{"loss_type": "grpo"} | theirs, **plain)
    rows = Dataset.from_list([{"prompt": "a"}])
    trainer = trl.GRPOTrainer(str(tmp_path), lambda **_: [], config, rows)
    model, ids = trainer.model.eval(), torch.randint(6, (16, 6))
    logprobs = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    old, advantages = logprobs.detach() + 0.5 * torch.randn(16, 5), torch.randn(16)
    mask = torch.arange(5) <= torch.randint(5, (16, 1))
    batch = {"prompt_ids": ids[:, :1], "prompt_mask": torch.ones_like(ids[:, :1])}
    batch |= {"completion_ids": ids[:, 1:], "completion_mask": mask.long()}
    batch |= {"advantages": advantages, "old_per_token_logps": old}
    expected = trainer.compute_loss(model, batch | {"num_items_in_batch": mask.sum()})

    loss = toys.variant_loss(logprobs, old, advantages, mask, **ours)
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(each, model.lm_head.weight) for each in (loss, expected)]
    torch.testing.assert_close(*gradients)
    assert torch.allclose(loss, grpo_loss(logprobs, old, advantages, mask)) == (not ours)


def test_a_reply_of_digits_ends_at_its_first_zero_and_is_scored_up_to_there():
    written = torch.tensor([[1, 3, 0, 5, 0, 2], [1, 1, 1, 1, 1, 1], [5, 0, 3, 0, 0, 0]])
    logits = 99.0 * torch.nn.functional.one_hot(written, toys.TOKENS)
    groups = toys.write_digits(logits, torch.arange(3), 2, torch.Generator())  # to make 4, 6 and 8
    assert groups.mask.sum(dim=-1).tolist() == [[3, 3], [6, 6], [2, 2]]
    assert groups.scores.tolist() == [[1, 1], [1, 1], [0, 0]]


@pytest.mark.parametrize(("useful", "kept", "batches"), [(8, 8, 1), (3, 8, 3), (0, 0, 8)])
def test_dynamic_sampling_fills_the_batch_or_gives_up(useful, kept, batches):
    scores = (torch.arange(8.0) % 2)[:, None].repeat(1, 2)
    scores[:useful] = torch.tensor([0.0, 1.0])
    batch = toys.Groups(torch.arange(8), torch.zeros(8, 2, 6), torch.ones(8, 2, 6), scores)
    groups, sampled = toys.dynamic_sampling(lambda: batch)
    assert sampled == batches and groups.scores.tolist() == [[0, 1]] * kept
    assert groups.prompts.tolist() == ([*range(useful)] * batches)[:8]


def test_the_table_learns_and_loses_entropy_and_only_later_updates_are_clipped():
    first, *_, last = toys.train_digits(0, dynamic=True)
    assert last["accuracy"] > first["accuracy"] + 0.5 and last["entropy"] < first["entropy"] / 2
    assert last["clipped"] > 0.05 and last["replies"] > 50 * 64
    last = toys.train_digits(0, rounds=10, updates=1)[-1]
    assert last["clipped"] == 0 and last["replies"] == 10 * 64


def test_methods_are_compared_seed_by_seed():
    points = {"a": [{"x": 0.0}, {"x": 10.0}], "b": [{"x": 1.0}, {"x": 11.0}]}
    assert repr(toys.against_first(points, "x", paired="x")).splitlines()[1:] == [
        "a | 5.00 | ",
        "b | 6.00 | +1.00 (+1.00 to +1.00)",
    ]
