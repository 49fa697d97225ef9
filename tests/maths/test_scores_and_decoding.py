import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import tensor
from torch.testing import assert_close
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlhf_nb import maths

SEEDS = st.integers(0, 10_000)


@given(SEEDS)
def test_the_yes_no_score_is_a_log_odds(seed):
    torch.manual_seed(seed)
    yes, no, unsure = torch.randn(3, 5).softmax(dim=0)
    score = maths.yes_no_score(yes, no)
    assert_close(score.sigmoid(), yes + unsure / 2)
    assert_close(maths.yes_no_score(no, yes), -score)
    assert not maths.yes_no_score(yes / 2, yes / 2).any()


def test_rounding_past_one_gives_no_nan():
    assert maths.yes_no_score(tensor([1.0000002, 1.0]), tensor([1e-9, 0.0])).isfinite().all()


@given(SEEDS)
def test_the_soft_minimum_lies_between_the_minimum_and_the_mean(seed):
    torch.manual_seed(seed)
    scores, weights = torch.randn(4, 3) * 5, torch.rand(3) + 0.1
    given_weights = weights.clone()
    soft = maths.soft_minimum(scores, weights)
    assert weights.equal(given_weights)
    assert (scores.amin(dim=1) <= soft + 1e-5).all()
    assert (soft <= scores @ weights / weights.sum() + 1e-5).all()
    assert_close(maths.soft_minimum(scores, 7 * weights), soft)
    assert_close(maths.soft_minimum(scores[:, :1], weights[:1]), scores[:, 0])


def test_ties_and_unreadable_scores_keep_their_label():
    chosen, rejected = tensor([0, 1, 0, math.nan, 0]), tensor([1, 0, 0, 1, math.nan])
    assert maths.should_flip(chosen, rejected).tolist() == [True, False, False, False, False]
    assert not maths.should_flip(chosen, rejected, margin=1.0).any()


def test_the_earliest_best_and_worst_are_paired_unless_all_tie():
    best, worst = maths.best_and_worst(tensor([[1.0, 3, 3, 1], [2, 2, 2, 2], [0, -1, 5, -1]]))
    assert (best.tolist(), worst.tolist()) == ([1, 10], [0, 9])


@pytest.mark.parametrize("shift", [0, 10])
def test_values_tilt_an_even_choice(shift):
    values = tensor([[0, math.log(3)]]) + shift
    logits = maths.guided_logits(torch.zeros(1, 2), tensor([[0, 1]]), values, strength=1)
    assert_close(logits.softmax(dim=-1), tensor([[0.25, 0.75]]))


@given(SEEDS)
def test_guidance_moves_only_the_candidates_and_by_nothing_in_all(seed):
    torch.manual_seed(seed)
    logits, values = torch.randn(2, 9), torch.randn(2, 3)
    top = logits.topk(3).indices
    moved = maths.guided_logits(logits, top, values, strength=2) - logits
    assert_close(moved.sum(dim=1), torch.zeros(2))
    assert not moved.scatter(1, top, 0.0).any()
    assert_close(maths.guided_logits(logits, top, values + 10, strength=2) - logits, moved)
    assert_close(maths.guided_logits(logits, top, values, strength=0), logits)
    assert_close(maths.guided_logits(logits, top, torch.full((2, 3), 4.0), strength=2), logits)


@given(SEEDS)
def test_guiding_every_token_multiplies_by_the_exponential_of_its_value(seed):
    torch.manual_seed(seed)
    logits, values = torch.randn(2, 1, 6)
    tilted = logits.softmax(dim=-1) * (1.5 * values).exp()
    guided = maths.guided_logits(logits, torch.arange(6)[None], values, strength=1.5)
    assert_close(guided.softmax(dim=-1), tilted / tilted.sum())


@given(SEEDS, st.integers(1, 30), st.floats(0.05, 0.95))
def test_top_k_and_top_p_agree_with_transformers(seed, top_k, top_p):
    torch.manual_seed(seed)
    logits = torch.randn(3, 20)
    theirs = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits / 0.7))
    ours = maths.next_token_logprobs(logits, temperature=0.7, top_k=top_k, top_p=top_p)
    assert_close(ours, theirs.log_softmax(dim=-1))


def test_draws_follow_the_distribution_and_never_take_an_impossible_token():
    probabilities = tensor([0, 0.25, 0, 0.75, 0])
    uniform = torch.cat([(torch.arange(998) + 0.5) / 998, tensor([0, 1 - 2**-24])])
    counts = maths.draw(probabilities.log().expand(1000, -1), uniform).bincount(minlength=5)
    assert counts[::2].tolist() == [0, 0, 0]
    assert_close(counts / 1000, probabilities, atol=2e-3, rtol=0)


def test_the_interval_is_students_and_repeats_do_not_narrow_it():
    values = [0.1, 0.7, -0.2, 0.4, 1.3]
    expected = pytest.approx((0.46, *stats.t.interval(0.95, 4, 0.46, stats.sem(values))), rel=1e-9)
    assert maths.mean_interval(values) == expected
    assert maths.mean_interval(values * 3, np.arange(15) % 5) == expected
    assert math.isnan(maths.mean_interval([1.0, 2.0], ["a", "a"])[1])


@pytest.mark.parametrize(("right", "trials"), [(0, 900), (1, 900), (450, 900), (900, 900)])
def test_a_share_of_many_independent_trials_has_wilsons_interval(right, trials):
    expected = stats.binomtest(right, trials).proportion_ci(method="wilson")
    found = maths.share_interval([1.0] * right + [0.0] * (trials - right))
    assert found[1:] == pytest.approx(expected, abs=2e-4)


@given(st.lists(st.sampled_from([0.0, 0.5, 1.0]), min_size=2, max_size=30), st.integers(2, 30))
def test_a_shares_interval_holds_it_has_a_width_and_stays_between_0_and_1(values, groups):
    share, low, high = maths.share_interval(values, [i % groups for i in range(len(values))])
    assert 0 <= low <= share <= high <= 1 and high - low > 0.01


@pytest.mark.parametrize(
    ("alike", "sure"),
    [
        ([1.0] * 15 + [0.9995], [1.0] * 16),  # pass@8, with one prompt that sometimes fails
        ([0.0] * 15 + [0.01], [0.0] * 16),  # pass@1, with one lucky reply
        ([1.0, 0.999, 0.998, 1.0] * 10, [1.0] * 40),  # a judge that is all but certain
    ],
)
def test_values_near_an_end_have_about_the_interval_of_those_at_it(alike, sure):
    assert maths.share_interval(alike) == pytest.approx(maths.share_interval(sure), abs=0.002)


def test_copies_of_a_trial_do_not_narrow_a_shares_interval():
    once = [1.0, 1.0, 0.0, 1.0, 1.0]
    assert maths.share_interval(once * 3, np.arange(15) % 5) == pytest.approx(
        maths.share_interval(once)
    )


def test_the_best_of_n_bound():
    assert [maths.best_of_n_kl_bound(n) for n in (1, 2)] == [0, pytest.approx(math.log(2) - 0.5)]
