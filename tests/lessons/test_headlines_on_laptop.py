"""The headlines on the real models. Run with `python start.py test -m laptop`.

RLHF_NB_SEED picks another seed, and RLHF_NB_RUNS names a folder of finished runs to check instead.
"""

import os
from pathlib import Path

import pytest

from rlhf_nb.runs.execute import execute
from rlhf_nb.runs.folder import finished

pytestmark = pytest.mark.laptop


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = Path(os.environ.get("RLHF_NB_RUNS") or tmp_path_factory.mktemp("laptop"))

    def of(lesson):
        if not finished(folder / lesson):
            execute(lesson, {"output_dir": folder, "seed": os.environ.get("RLHF_NB_SEED", 0)})
        metrics = finished(folder / lesson)
        headline = metrics["headline"]
        assert metrics["profile"] == "laptop"
        assert headline["cases"] >= 96 and headline["gain_ci95"][0] > 0
        return metrics, headline["before"], headline["after"]

    return of


def test_the_evaluator_answers_questions_about_tone(result):
    metrics, _, after = result("evaluator")
    assert metrics["headline"]["name"] == "accuracy (tone)" and after >= 0.85
    assert len(metrics["results"]) >= 2


def test_the_reward_model_beats_its_labels(result):
    _, before, after = result("relabel")
    assert before == pytest.approx(0.75) and after >= 0.85


@pytest.mark.parametrize(
    ("lesson", "name", "gain"), [("ppo", "repaired", 0.15), ("vas", "steered", 0.10)]
)
def test_replies_get_warmer_and_stay_relevant_and_varied(result, lesson, name, gain):
    metrics, before, after = result(lesson)
    assert after - before >= gain and metrics["headline"]["n"] >= 2 * 96
    for kept in ("relevance", "distinct"):
        assert metrics["heldout"][name][kept] >= 0.8 * metrics["heldout"]["start"][kept]


def test_the_hacked_policy_gains_reward_and_loses_relevance(result):
    heldout = result("ppo")[0]["heldout"]
    assert heldout["hacked"]["reward"] > heldout["start"]["reward"]
    assert heldout["hacked"]["relevance"] < 0.8 * heldout["start"]["relevance"]


def test_online_dpo_improves_on_its_warm_start(result):
    _, before, after = result("oaif")
    assert after - before >= 0.08
