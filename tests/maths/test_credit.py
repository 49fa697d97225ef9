import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from rlhf_nb import maths

SEEDS, SHARES = st.integers(0, 10_000), st.floats(0, 1)


def episode(seed):
    """Scores, values and a mask for four replies of up to six tokens."""
    torch.manual_seed(seed)
    return torch.randn(4), torch.randn(4, 6), torch.arange(6) < torch.randint(1, 7, (4, 1))


def only_the_score(scores, mask):
    zeros = torch.zeros(mask.shape)
    return maths.kl_shaped_rewards(scores, zeros, zeros, mask, beta=0.0)


@pytest.mark.parametrize("width", [3, 5])
def test_a_final_score_decays_backwards_by_lambda(width):
    mask, zeros = torch.arange(width)[None] < 3, torch.zeros(1, width)
    expected = tensor([[0.9025, 0.95, 1, 0, 0]])[:, :width]
    assert_close(maths.gae(only_the_score(tensor([1.0]), mask), zeros, mask), expected)
    assert_close(maths.td_lambda_targets(tensor([1.0]), zeros, mask), expected)


def test_the_score_lands_once_on_the_last_real_token():
    mask, ones = tensor([[True, True, True], [True, False, False]]), torch.ones(2, 3)
    rewards = maths.kl_shaped_rewards(tensor([5.0, 7.0]), -ones, -3 * ones, mask, beta=0.5)
    assert rewards.tolist() == [[-1, -1, 4], [6, 0, 0]]


@given(SEEDS, SHARES, SHARES)
def test_td_lambda_targets_are_advantages_plus_values(seed, gamma, lam):
    scores, values, mask = episode(seed)
    advantages = maths.gae(only_the_score(scores, mask), values, mask, gamma=gamma, lam=lam)
    targets = maths.td_lambda_targets(
        scores, values.where(mask, math.nan), mask, gamma=gamma, lam=lam
    )
    assert_close(targets, (advantages + values) * mask)


@given(SEEDS)
def test_without_discount_or_penalty_every_return_is_the_score(seed):
    scores, values, mask = episode(seed)
    returns = maths.gae(only_the_score(scores, mask), values, mask, lam=1.0) + values
    assert_close(returns * mask, scores[:, None] * mask)
    assert_close(maths.td_lambda_targets(scores, values, mask, lam=1.0), scores[:, None] * mask)


@given(SEEDS)
def test_the_kl_estimate_is_unbiased_and_never_negative(seed):
    torch.manual_seed(seed)
    policy, reference = torch.randn(2, 5, 1).log_softmax(dim=1)
    estimates = maths.kl_estimate(policy, reference, torch.ones(5, 1, dtype=torch.bool))
    assert (estimates >= 0).all()
    assert_close(estimates @ policy.exp()[:, 0], (policy.exp() * (policy - reference)).sum())


@pytest.mark.parametrize(
    ("target", "kl", "factor"),
    [(6, 6, 1), (6, 60, 1.1), (6, 0, 0.9), (6, 6.6, 1.05), (None, 60, 1)],
)
def test_beta_follows_the_kl(target, kl, factor):
    controller = maths.KLController(0.05, target, horizon=128)
    controller.update(kl, n=64)
    assert controller.beta == pytest.approx(0.05 * factor)


def test_beta_stays_positive_on_a_short_horizon():
    controller = maths.KLController(0.05, target=6, horizon=1)
    controller.update(0, n=1000)
    assert controller.beta > 0


def test_running_moments_equal_those_of_the_pooled_clipped_scores():
    scores = torch.randn(30, generator=torch.Generator().manual_seed(0)) * 8 + 3
    state = maths.ScoreScaler("running", clip_before=10).state_dict()
    for chunk in scores.split(7):
        scaler = maths.ScoreScaler()
        scaler.load_state_dict(state)
        scaler.update(chunk.tolist())
        state = scaler.state_dict()
    clipped = scores.clamp(-10, 10)
    assert scaler.mean == pytest.approx(clipped.mean().item())
    assert_close(scaler(scores), clipped / clipped.std())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scaling": "none"}, [4, 8]),
        ({"scaling": "ref"}, [2, 4]),
        ({"scaling": "ref", "ref_std": 4}, [1, 2]),
        ({"scaling": "normalise", "clip_after": 1}, [0.4 / 8.8**0.5, 1]),
    ],
)
def test_each_scaling(options, expected):
    scaler = maths.ScoreScaler(**options)
    scaler.update([0, 2, 4])
    scaler.update([4, 8])
    assert scaler(tensor([4.0, 8.0])).tolist() == pytest.approx(expected, abs=1e-6)


def test_equal_scores_scale_to_finite_numbers():
    scaler = maths.ScoreScaler("running")
    scaler.update([0.3] * 4)
    assert scaler(tensor([0.3])).isfinite()
