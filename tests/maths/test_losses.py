import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from rlhf_nb import InputError, maths

MASK = tensor([[True, True, True], [True, False, False]])


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_the_worked_examples():
    assert maths.bradley_terry_loss(tensor([1.0]), tensor([0.0])) == pytest.approx(0.3133, abs=1e-4)
    sides = tensor([[-1.0], [-4.0], [-2.0], [-3.0]])  # a margin of 2
    assert maths.dpo_loss(*sides, beta=0.1) == pytest.approx(0.5981, abs=1e-4)
    assert maths.dpo_variant_loss(*sides) == maths.dpo_loss(*sides)
    assert maths.dpo_variant_loss(*sides, loss_type="hinge") == pytest.approx(0.8)
    assert maths.dpo_variant_loss(*sides, loss_type="ipo") == pytest.approx(9)
    smoothed = maths.dpo_variant_loss(*sides, label_smoothing=0.1)
    assert smoothed == pytest.approx(0.9 * 0.5981 + 0.1 * 0.7981, abs=1e-4)


def test_an_unknown_loss_type_is_refused():
    with pytest.raises(InputError, match="'dpo'"):
        maths.dpo_variant_loss(*random(4, 2), loss_type="dpo")


def test_identical_replies_give_log_two_and_no_gradient():
    both, ref = random(3).requires_grad_(), random(3, seed=1)
    loss = maths.dpo_loss(both, both, ref, ref)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert not both.grad.any()


def test_swapping_the_pair_negates_the_margin():
    w, lost, ref_w, ref_lost = random(4, 1)
    one, other = maths.dpo_loss(w, lost, ref_w, ref_lost), maths.dpo_loss(lost, w, ref_lost, ref_w)
    assert_close((-one).exp() + (-other).exp(), tensor(1.0))  # σ(m) + σ(-m) = 1


@pytest.mark.parametrize(
    ("formula", "arguments"),
    [
        (maths.sft_loss, 1),
        (maths.masked_mean, 1),
        (maths.sequence_logprobs, 1),
        (maths.whiten, 1),
        (maths.value_loss, 2),
        (maths.kl_estimate, 2),
        (maths.gae, 2),
        (maths.clipped_policy_loss, 3),
        (maths.clipped_value_loss, 3),
    ],
)
@pytest.mark.parametrize("junk", [1e4, math.nan])
def test_padding_changes_no_result(formula, arguments, junk):
    clean = random(arguments, 2, 3)
    assert_close(formula(*clean.where(MASK, junk), MASK), formula(*clean, MASK))


def test_ppo_stops_pushing_once_the_ratio_has_left_the_clip_range():
    logprobs = tensor([[1.5, 1.5, 0.5, 0.5]]).log().requires_grad_()
    advantages, mask = tensor([[1.0, -1.0, 1.0, -1.0]]), torch.ones(1, 4, dtype=torch.bool)
    loss = maths.clipped_policy_loss(logprobs, torch.zeros(1, 4), advantages, mask)
    loss.backward()
    assert loss.item() == pytest.approx((-1.2 + 1.5 - 0.5 + 0.8) / 4)
    assert_close(logprobs.grad, tensor([[0, 1.5, -0.5, 0]]) / 4)


def test_the_clipped_value_loss_takes_the_worse_error():
    values, old, returns = tensor([[[1.0, -1.0]], [[0.0, 0.0]], [[1.0, 1.0]]])
    loss = maths.clipped_value_loss(values, old, returns, tensor([[True, True]]))
    assert loss.item() == pytest.approx(0.5 * (0.8**2 + 2**2) / 2)


def test_whitening_gives_unit_variance_and_survives_having_none():
    whitened = maths.whiten(random(2, 3), MASK)[MASK]
    assert_close([whitened.mean(), whitened.var(correction=0)], [tensor(0.0), tensor(1.0)])
    assert not maths.whiten(torch.ones(2, 3), MASK).any()
    assert maths.whiten(tensor([[7.0]]), tensor([[True]])) == 0
