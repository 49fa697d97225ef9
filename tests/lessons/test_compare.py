"""Matching the methods' KL, and the comparison's own cells."""

import json
from types import SimpleNamespace

import pytest
import torch

from rlhf_nb.models import LanguageModel
from rlhf_nb.recipes.compare.steps import common_n, kl_of, nearest, search
from rlhf_nb.recipes.lesson import lessons
from rlhf_nb.views import plots

ROWS = [{"prompt": "Where is my parcel?", "reply": "It comes on Monday."}]


def point(kl, **more):
    """It has no quality, so a search that read one would fail."""
    scores = {name: torch.tensor([x, x]).float() for name, x in {"kl": kl, **more}.items()}
    return SimpleNamespace(scores=scores, cases=[0, 1])


def searched(kl_at, target=0.64, tolerance=0.05):
    return search(lambda scale: point(kl_at(scale)), point(kl_at(1)), target, tolerance, 3)


def defined(function, **names):
    """What the notebook's cell with this function defines, up to the function's end."""
    cells = json.loads(lessons()["compare"].path.read_text(encoding="utf-8"))["cells"]
    [source] = [text for c in cells if f"def {function}(" in (text := "".join(c["source"]))]
    exec(source[: source.index("\n\n\n", source.index(f"def {function}("))], names)
    return names[function]


@pytest.mark.parametrize(("power", "tries"), [(1.25, 1), (1, 2), (3, 2)])
def test_the_search_learns_how_fast_kl_grows(power, tries):
    points = searched(lambda scale: 4 * scale**power)
    assert len(points) == 1 + tries and list(points) == sorted(points)
    assert kl_of(points[nearest(points, 0.64)]) == pytest.approx(0.64, abs=1e-4)


@pytest.mark.parametrize("end", [0.66, 0.3, 0, -0.1])
def test_an_end_at_or_under_the_target_is_not_scaled(end):
    assert list(searched(lambda scale: end * scale)) == [1]


@pytest.mark.parametrize("below", [-0.02, 0, 0.1, 5])
def test_a_search_that_cannot_succeed_ends_and_keeps_every_try(below):
    points = searched(lambda scale: 3 if scale == 1 else below)
    assert len(points) == 4 and all(0 < scale <= 1 for scale in points)


@pytest.mark.parametrize(("least", "n"), [(1.3, 8), (1.0, 4), (0.2, 2), (0.1, 2)])
def test_the_target_is_the_largest_bound_that_every_method_reaches(least, n):
    assert common_n([8, 2, 4], [point(4), point(least)]) == n


@pytest.mark.parametrize("lora", [False, True])
def test_interpolation_runs_from_the_start_to_the_end_and_changes_neither(lora):
    start = LanguageModel.load("tiny:llama")
    fresh = (lambda s: start.with_lora(2, 4)) if lora else (lambda s: start.with_top_blocks(1))
    end, samples = fresh(None), start.encode(ROWS)
    for weight in (w for w in end.parameters() if w.requires_grad):
        weight.data += 0.1
    before, after = start.logprobs(samples), end.logprobs(samples)
    given = {"contest": SimpleNamespace(trainable=fresh), "policies": {"dpo": end}, "s": None}
    interpolated = defined("interpolated", torch=torch, **given)
    low, half, high = (interpolated("dpo", scale).logprobs(samples) for scale in (0, 0.5, 1))
    torch.testing.assert_close((low, high), (before, after), atol=1e-4, rtol=0)
    assert not half.allclose(before, atol=1e-3) and not half.allclose(after, atol=1e-3)
    assert start.logprobs(samples).equal(before) and end.logprobs(samples).equal(after)


def test_the_judges_choice_is_read_at_the_letter():
    judge, questions = LanguageModel.load("tiny:llama"), ["Which one?", "Is A or B the kinder one?"]
    given = {"reference": judge, "s": SimpleNamespace(judge_model=None)}
    found = defined("chance_of_a", torch=torch, **given)(questions)
    for question, chance in zip(questions, found, strict=True):
        answers = [judge.encode([{"prompt": question, "reply": f"Reply {x}"}]) for x in "AB"]
        a, b = (judge.logprobs(answer)[0, :-1].sum() for answer in answers)
        assert chance == pytest.approx((a - b).sigmoid().item(), abs=1e-4)


def test_averaging_both_orders_cancels_a_liking_for_the_first_place():
    def biased(questions):
        return torch.tensor([0.3 + (0.6 if q == "kind rude" else 0.4) for q in questions])

    given = {"QUESTION": "{a} {b}", "asked": ROWS * 2, "chance_of_a": biased}
    first, second = defined("both_orders", **given)(["kind", "rude"], ["rude", "kind"])
    assert ((first + second) / 2).tolist() == pytest.approx([0.6, 0.4])


def test_the_frontier_leaves_out_a_method_without_the_measure_and_keeps_the_colours(monkeypatch):
    monkeypatch.setattr(plots, "picture", lambda figure, alt: figure)
    paths = {"picked": [point(1)], "trained": [point(2, entropy=3)]}
    both, one = (ax.containers for ax in plots.frontier(paths, "kl", "entropy").axes)
    assert [line.get_label() for line in one] == ["trained"]
    assert one[0][0].get_color() == both[1][0].get_color() != both[0][0].get_color()
