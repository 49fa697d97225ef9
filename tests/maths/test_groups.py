from itertools import combinations
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf_nb import maths

SCORES = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))


def test_centring_is_leaving_one_out_but_for_a_constant():
    centred = maths.group_advantages(SCORES, divide=False)
    torch.testing.assert_close(centred, maths.rloo_advantages(SCORES) * 5 / 6)


def test_grpos_advantages_ignore_each_prompts_zero_and_scale():
    moved = SCORES * torch.arange(1, 6)[:, None] + torch.arange(5)[:, None]
    torch.testing.assert_close(
        maths.group_advantages(moved), maths.group_advantages(SCORES), atol=1e-3, rtol=0
    )


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_mean_best_over_every_subset(scores, data):
    k = data.draw(st.integers(1, len(scores)))
    expected = fmean(map(max, combinations(scores, k)))
    assert maths.pass_at_k(torch.tensor([scores]).float(), k) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("n", "k"), [(16, 8), (16, 4), (10, 3), (64, 32)])
def test_a_sure_pass_is_exactly_one_so_that_it_gets_the_interval_of_a_share(n, k):
    scores = torch.ones(2, n)
    scores[1, : k - 1] = 0
    assert maths.pass_at_k(scores, k).tolist() == [1, 1]


def test_on_its_own_samples_grpos_loss_is_zero_and_its_gradient_is_the_policy_gradient():
    logprobs, advantages = (-SCORES[:2].abs()).requires_grad_(), torch.tensor([1.0, -1.0])
    mask = torch.arange(6) < torch.tensor([[2], [6]])
    for divide, weights in ((True, [[-1 / 4], [1 / 12]]), (False, [[-1 / 2], [1 / 2]])):
        loss = maths.grpo_loss(
            logprobs, logprobs.detach(), advantages, mask, divide_by_length=divide
        )
        assert loss.item() == (0 if divide else 2)
        [gradient] = torch.autograd.grad(loss, logprobs)
        torch.testing.assert_close(gradient, torch.tensor(weights) * mask)


def test_losses_on_implicit_rewards_are_those_on_log_probabilities():
    chosen, rejected = maths.implicit_reward(SCORES[:2], SCORES[2:4], beta=0.3)
    torch.testing.assert_close(
        maths.bradley_terry_loss(chosen, rejected), maths.dpo_loss(*SCORES[:4], beta=0.3)
    )
    torch.testing.assert_close(
        maths.ipo_loss(chosen, rejected, beta=0.3),
        maths.dpo_variant_loss(*SCORES[:4], beta=0.3, loss_type="ipo"),
    )
