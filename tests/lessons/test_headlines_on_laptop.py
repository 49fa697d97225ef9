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
        assert metrics["profile"] == "laptop" and not metrics["settings"].get("rehearse")
        assert headline["cases"] >= {"oaif": 96, "overopt": 32, "scratch": 48}.get(lesson, 200)
        low, high = headline["gain_ci95"]
        assert high < 0 if lesson == "overopt" else low > 0
        return metrics, headline["before"], headline["after"]

    return of


def test_the_evaluator_answers_questions_about_tone(result):
    metrics, _, after = result("evaluator")
    assert metrics["headline"]["name"] == "accuracy (tone)" and after >= 0.90
    assert len(metrics["results"]) >= 2


def test_the_reward_model_beats_its_labels(result):
    _, before, after = result("relabel")
    assert before == pytest.approx(0.75) and after >= 0.95


@pytest.mark.parametrize(
    ("lesson", "name", "gain"), [("ppo", "repaired", 0.35), ("vas", "steered", 0.25)]
)
def test_more_replies_are_good_and_they_keep_the_fact_and_stay_varied(result, lesson, name, gain):
    metrics, before, after = result(lesson)
    start, tuned = (metrics["heldout"][key] for key in ("start", name))
    assert after - before >= gain and after == pytest.approx(tuned["good"])
    assert tuned["fact"] >= start["fact"] - 0.05
    assert tuned["distinct"] >= 0.8 * start["distinct"]


def test_the_repaired_policys_warmth_fits_the_news(result):
    assert result("ppo")[0]["heldout"]["repaired"]["misfit"] <= 0.15


def test_the_hacked_policy_gains_reward_and_loses_the_fact(result):
    changes = result("ppo")[0]["changes"]["hacked"]
    assert changes["reward"][1] > 0
    assert changes["fact"][0] <= -0.15 and changes["fact"][2] < 0


def test_online_dpo_improves_on_its_warm_start(result):
    metrics, before, after = result("oaif")
    assert after - before >= 0.10
    assert metrics["ai_feedback"]["agreement"][1] > 0.5


def test_every_method_ends_its_path_with_more_good_replies(result):
    metrics, before, _ = result("compare")
    ends = {row["method"]: row for row in metrics["frontier"]}
    assert ends.keys() == {"best_of_n", "ppo", "vas", "dpo", "sft", "offline_dpo", "grpo"}
    start = metrics["start"]["good"]  # on the prompts of the contest
    assert all(e["gold"] >= start + 0.15 and e["gold_gain_ci95"][0] > 0 for e in ends.values())
    assert before == pytest.approx(result("ppo")[1], abs=0.011)


def test_offline_dpo_once_repaired_makes_replies_good_and_keeps_the_fact(result):
    metrics, before, after = result("dpo")
    assert after - before >= 0.25
    assert metrics["changes"]["repaired"]["fact"][0] >= -0.05 - 1e-6


def test_offline_dpo_alone_displaces_the_fact(result):
    assert result("dpo")[0]["changes"]["DPO alone"]["fact"][2] < 0


def test_greedy_decoding_and_more_tokens_together_give_most_of_grpos_gain(result):
    metrics, before, after = result("grpo")
    right = {name: each["accuracy"] for name, each in metrics["baselines"].items()}
    assert after - before >= 0.5
    assert right["tuned"] > max(right["start, more tokens"], right["start, greedy"])
    assert right["start, greedy, more tokens"] > 0.7 * right["tuned, greedy"]
    assert metrics["heldout"]["tuned"]["entropy"] < metrics["heldout"]["start"]["entropy"] / 5


def test_gold_rises_and_then_falls_under_the_weakest_proxy(result):
    metrics, peak, _ = result("overopt")
    assert metrics["n"][-1] >= 256 and peak > metrics["curves"]["32 labels"]["gold"][0]


def test_from_nothing_all_six_trainings_gain_and_the_losses_agree(result):
    metrics, _, _ = result("scratch")
    plain, *others = metrics["losses"].values()
    assert others == [pytest.approx(plain, abs=1e-4)] * 2
    for label in (*plain, *(f"TRL's {method}" for method in plain)):
        assert metrics["results"][label]["gain_ci95"][0] > 0
