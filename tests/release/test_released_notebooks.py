"""A course that the release laid out runs on today's package, each lesson on the last's output."""

import math
import shutil

import pytest

from rlhf_nb.records import read_jsonl
from rlhf_nb.runs.course import course_root, data_file, notebook_path
from rlhf_nb.runs.storage.folder import finished
from tests.release.stored import FROZEN

BASE = {"profile": "tiny", "precision": "float32"}
TRAINING = BASE | {"steps": 2, "batch_size": 4, "eval_size": 4}
SAMPLING = TRAINING | {"max_new_tokens": 6, "warm_start_steps": 2}
SETTINGS = {
    "foundations": BASE,
    "evaluator": TRAINING,
    "relabel": TRAINING,
    "ppo": SAMPLING | {"eval_samples": 1, "hack_steps": 1},
    "vas": SAMPLING | {"eval_samples": 1, "value_samples": 16, "strengths": [1]},
    "oaif": SAMPLING | {"cold_steps": 1},
    "compare": TRAINING | {"best_of": [2]},
    "workbench": BASE,
}
NEEDS = {
    "ppo": ["relabel"],
    "vas": ["relabel"],
    "compare": ["ppo", "vas"],
    "workbench": ["evaluator", "ppo", "vas", "oaif"],
}
LEAVES = {
    "foundations": [],
    "evaluator": ["adapter/adapter_config.json", "training/evaluator.json"],
    "relabel": ["reward_model/config.json", "relabelled.jsonl", "relabelled/dataset_dict.json"],
    "ppo": ["policy/config.json", "warm_start/config.json", "training/hacked.json"],
    "vas": ["value_model/value_model.json", "relevance_model/value_model.json"],
    "oaif": ["adapter/adapter_config.json", "warm_start/config.json", "training/cold.json"],
    "compare": ["adapter/adapter_config.json", "training/dpo.json"],
}


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    root = tmp_path_factory.mktemp("released").resolve()
    for part in ("notebooks", "data"):
        shutil.copytree(FROZEN / part, root / part)
    return root


@pytest.fixture
def run(course, laid_out, monkeypatch):
    """Runs a released notebook, after any that it needs and that no test has run yet."""
    monkeypatch.chdir(laid_out)
    runs = laid_out / "runs"

    def run(lesson):
        for earlier in NEEDS.get(lesson, ()):
            result(earlier)
        return course.run(lesson, short=False, output_dir=runs, **SETTINGS[lesson])

    def result(lesson):
        if not finished(runs / lesson):
            run(lesson)
        return runs / lesson

    run.result = result
    return run


def test_the_released_notebooks_and_data_are_those_in_use(run, laid_out):
    assert course_root() == laid_out
    assert {notebook_path(lesson).parent for lesson in SETTINGS} == {laid_out / "notebooks"}
    assert data_file("support_desk.jsonl").parent == laid_out / "data"


@pytest.mark.parametrize("lesson", LEAVES)
def test_a_released_lesson_finishes_and_leaves_its_results(run, lesson):
    folder = run.result(lesson)
    metrics = finished(folder)
    assert metrics["lesson"] == lesson and SETTINGS[lesson].items() <= metrics["settings"].items()
    assert [name for name in LEAVES[lesson] if not (folder / name).is_file()] == []
    assert all(math.isfinite(metrics["headline"][side]) for side in ("before", "after"))
    losses = [step["loss"] for step in metrics["history"]]
    assert losses and all(map(math.isfinite, losses))
    assert lesson == "foundations" or len(losses) == 2
    for earlier in NEEDS.get(lesson, ()):
        used = finished(folder.with_name(earlier))["fingerprint"]
        assert metrics["used"][f"lesson {earlier}"] == used


def test_the_released_relabelling_orders_every_pair_by_its_scores(run):
    rows = list(read_jsonl(run.result("relabel") / "relabelled.jsonl"))
    assert len(rows) == len(list(read_jsonl(FROZEN / "data" / "support_desk.jsonl")))
    assert all(row["score_chosen"] >= row["score_rejected"] for row in rows)


@pytest.mark.parametrize("lesson", ["ppo", "vas", "oaif"])
def test_a_released_lesson_saves_the_replies_of_its_headline(run, lesson):
    folder = run.result(lesson)
    rows = list(read_jsonl(folder / "heldout.jsonl"))
    assert len(rows) == finished(folder)["headline"]["n"] > 0
    assert all({"prompt", "before", "after"} <= row.keys() for row in rows)


def test_the_released_comparison_has_all_four_methods(run):
    frontier = finished(run.result("compare"))["frontier"]
    assert {row["method"] for row in frontier} == {"best_of_n", "ppo", "vas", "dpo"}


def test_the_released_workbench_opens_what_the_released_lessons_left(run):
    bench = run("workbench")["bench"]
    assert {"evaluator", "relabel", "ppo", "vas", "oaif"} <= bench.runs.keys()
    assert {"PPO", "PPO, hacked"} <= bench.players()["policies"].keys()
