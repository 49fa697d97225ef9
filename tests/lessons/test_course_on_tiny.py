"""Papermill runs every lesson once, offline, on `tiny`; the tests then read what it left."""

import json
import os
import re
import subprocess
import sys

import nbformat
import pytest

from rlhf_nb.recipes.lesson import lessons
from rlhf_nb.records import read_jsonl
from rlhf_nb.tasks.splits import by_split
from rlhf_nb.training import SavedRun
from tests.conftest import COURSE


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    folder = tmp_path_factory.mktemp("course")
    # An empty Hub cache: nothing that was downloaded earlier can be relied on.
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}
    command = [sys.executable, "-m", "rlhf_nb", "run", "--profile", "tiny", "--output-dir", folder]
    done = subprocess.run(
        command, env=os.environ | offline, capture_output=True, encoding="utf-8", errors="replace"
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return folder


def metrics(course, lesson):
    return json.loads((course / lesson / "metrics.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("lesson", COURSE)
def test_the_lesson_learns(course, lesson):
    headline = metrics(course, lesson)["headline"]
    low, high = headline["gain_ci95"]
    assert low <= headline["after"] - headline["before"] + 1e-9 <= high + 2e-9
    assert high < 0 if lesson == "overopt" else low > 0  # whose headline is a fall


def test_proxies_learn_and_more_labels_end_higher(course):
    curves = metrics(course, "overopt")["curves"]
    few, many = curves["32 labels"], curves["1024 labels"]
    assert max(few["gold"]) > few["gold"][0] and many["gold"][-1] > few["gold"][-1]
    assert all(curve["proxy"] == sorted(curve["proxy"]) for curve in curves.values())
    assert curves["biased labels"]["words"][-1] > curves["biased, length control"]["words"][-1]


@pytest.mark.parametrize("lesson", ["dpo", "grpo", "overopt"])
def test_a_later_lesson_opens_in_the_workbench_and_exports(course, tmp_path, lesson):
    from transformers import AutoConfig

    from rlhf_nb.models.export import export
    from rlhf_nb.recipes.lesson import resolve
    from rlhf_nb.recipes.workbench.bench import Bench

    export(course / lesson, tmp_path / "model")
    kind = "SequenceClassification" if lesson == "overopt" else "CausalLM"
    assert AutoConfig.from_pretrained(tmp_path / "model").architectures[0].endswith(kind)
    bench = Bench(resolve("workbench", {"profile": "tiny", "output_dir": course}))
    if lesson == "overopt":  # the saved model ranks as the proxy did
        record = json.loads((course / lesson / "picks.json").read_text(encoding="utf-8"))
        ends = [record["picks"]["1024 labels"][i][0] for i in (0, -1)]
        reward = bench.rewards["overopt's reward model"]
        gap = reward(record["prompts"][:1] * 2, [pick["reply"] for pick in ends]).diff().item()
        assert gap == pytest.approx(ends[1]["proxy"] - ends[0]["proxy"], abs=1e-2) and gap > 0
        return
    players = bench.players(lesson)
    start, policy = players["start"], [*players["policies"].values()][-1]
    samples = policy.sample([players["row"]], players["sampling"], 8, seed=0)
    assert (policy.logprobs(samples) - start.logprobs(samples)).sum() > 0
    judge = bench.rewards["DPO's implicit reward"] if lesson == "dpo" else players["reward"]
    assert judge.of(samples).mean() > 0


@pytest.mark.parametrize("lesson", [name for name in COURSE if lessons()[name].policies])
def test_every_policy_opens_on_a_prompt_that_it_held_out(course, lesson):
    from rlhf_nb.recipes.lesson import resolve
    from rlhf_nb.recipes.workbench.bench import Bench

    bench = Bench(resolve("workbench", {"profile": "tiny", "output_dir": course}))
    heldout = [row["prompt"] for row in read_jsonl(course / lesson / "heldout.jsonl")]
    assert bench.players(lesson)["prompt"] in heldout


@pytest.mark.parametrize(
    ("lesson", "name", "count"),
    [("human", "more_data", 1), ("human", "more_data", 2), ("chat", "transfer_data", 1)],
)
def test_a_page_names_the_users_files_without_their_folders(tmp_path, lesson, name, count):
    from rlhf_nb.recipes.lesson import resolve
    from rlhf_nb.recipes.run import changed_settings

    files = [tmp_path / f"{i}.jsonl" for i in range(count)]
    for file in files:
        file.write_text('{"prompt": "Hi", "chosen": "Hello", "rejected": "No"}', "utf-8")
    s = resolve(lesson, {"profile": "tiny", name: ",".join(map(str, files))})
    shown = changed_settings(lesson, s.model_dump(mode="json"))
    assert shown == f"{name} = {', '.join(file.name for file in files)!r}"


@pytest.mark.parametrize("lesson", COURSE)
def test_metrics_have_the_promised_keys(course, lesson):
    found = metrics(course, lesson)
    assert (found["format"], found["lesson"], found["profile"]) == (1, lesson, "tiny")
    assert found["settings"]["seed"] == 0 and "torch" in found["versions"] and found["seconds"] > 0
    assert found["history"] and all(isinstance(step["loss"], float) for step in found["history"])
    assert {"name", "before", "after", "gain_ci95", "n"} <= found["headline"].keys()


@pytest.mark.parametrize("lesson", COURSE)
def test_the_executed_notebook_has_figures_and_no_widgets_or_warnings(course, lesson):
    notebook = nbformat.read(course / lesson / "notebook.ipynb", as_version=4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    kinds = {kind for output in outputs for kind in output.get("data", {})}
    assert "image/png" in kinds and not any("widget" in kind for kind in kinds)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert "image/png" in (course / lesson / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("lesson", ["ppo", "vas", "oaif", "dpo"])
def test_heldout_rows_are_those_of_the_headline_and_were_not_trained_on(course, lesson):
    from rlhf_nb.tasks.cases import desk_splits, messages

    rows = list(read_jsonl(course / lesson / "heldout.jsonl"))
    assert len(rows) == metrics(course, lesson)["headline"]["n"] == 200
    more = () if lesson == "oaif" else ("fact", "news")
    assert all(row.keys() == {"prompt", "before", "after", *more} for row in rows)
    assert not any("Customer:" in row["prompt"] for row in rows)
    trained = [
        row["prompt"] for row in (by_split(messages()) if lesson == "oaif" else desk_splits()).train
    ]
    assert not any(message in row["prompt"] for row in rows for message in trained)


def test_ppo_headline_can_be_recomputed_from_the_saved_replies(course):
    from rlhf_nb.recipes.lesson import resolve
    from rlhf_nb.tasks import task_for

    good = task_for(resolve("ppo", {"profile": "tiny"})).judges["good"]
    rows, headline = (
        list(read_jsonl(course / "ppo/heldout.jsonl")),
        metrics(course, "ppo")["headline"],
    )
    for side in ("before", "after"):
        scores = good([r["prompt"] for r in rows], [r[side] for r in rows], rows)
        assert scores.mean().item() == pytest.approx(headline[side], abs=1e-6)


def test_the_kl_controller_acts(course):
    history = metrics(course, "ppo")["history"]
    target = metrics(course, "ppo")["settings"]["kl_target"]
    for step, following in zip(history, history[1:], strict=False):
        assert (following["beta"] > step["beta"]) == (step["kl"] > target)
    betas = [step["beta"] for step in history]
    assert max(betas) > 1.2 * min(betas)


def test_kl_grows_with_the_strength_of_steering(course):
    sweep = metrics(course, "vas")["validation"]
    kls = [point["kl"] for name, point in sweep.items() if not name.startswith("warmth alone")]
    assert kls[0] == 0 and kls == sorted(set(kls))


def test_a_policy_gets_the_same_verdict_in_every_lesson(course):
    ppo, vas, compare = (metrics(course, lesson) for lesson in ("ppo", "vas", "compare"))
    assert ppo["headline"]["before"] == vas["headline"]["before"] == compare["headline"]["before"]
    points = {row["method"]: row for row in compare["frontier"]}
    assert points["ppo"]["gold"] == pytest.approx(ppo["headline"]["after"])
    assert points["vas"]["gold"] == pytest.approx(vas["headline"]["after"])


def test_every_method_is_measured_near_one_kl_at_a_point_of_its_path(course):
    found = metrics(course, "compare")
    target, methods = found["matched"]["kl"], found["matched_at"]
    assert methods.keys() == {"best_of_n", "ppo", "vas", "dpo", "sft", "offline_dpo", "grpo"}
    for method, key in methods.items():
        path = {r.get("scale", r.get("n")): r for r in found["frontier"] if r["method"] == method}
        assert path[key]["good"] == found["matched"][method]
        assert path[key]["kl"] == pytest.approx(target, abs=0.25)
        assert ("entropy" in path[key]) == (method != "best_of_n")
        assert len(path) >= 3 or method != "vas"
        assert path[max(path)]["reward"] > found["start"]["reward"]


@pytest.mark.parametrize("name", COURSE)
def test_a_run_leaves_what_the_lessons_record_says(course, name):
    lesson, folder = lessons()[name], course / name
    used = {key.removeprefix("lesson ") for key in metrics(course, name)["used"]}
    needs = () if name == "dpo" else lesson.needs  # on tiny, its pairs keep their labels
    assert set(needs) <= used <= {*lesson.needs, "relabel"}
    assert not lesson.main or any(SavedRun(folder).result.glob("*.safetensors"))
    for stage in filter(None, (lesson.main, *lesson.policies)):
        assert (folder / "training" / f"{stage}.json").is_file()


@pytest.mark.parametrize(("lesson", "untrained"), [("relabel", 0.693), ("dpo", 0.693), ("grpo", 0)])
def test_trl_gives_the_loss_that_the_lesson_gives(course, lesson, untrained):
    text = (course / lesson / "notebook.ipynb").read_text(encoding="utf-8")
    theirs, ours = map(
        float, re.search(r"loss is (-?\d\.\d+), and ours is (-?\d\.\d+)", text).groups()
    )
    assert theirs == pytest.approx(ours, abs=2e-4) and abs(ours - untrained) > 0.005


def test_from_nothing_each_method_learns_in_plain_code_and_in_trl(course):
    results = metrics(course, "scratch")["results"]
    for method in ("SFT", "DPO", "GRPO"):
        assert all(results[label]["gain_ci95"][0] > 0 for label in (method, f"TRL's {method}"))


@pytest.mark.parametrize(("method", "untrained"), [("SFT", 0), ("DPO", 0.693), ("GRPO", 0)])
def test_plain_code_trl_and_our_loop_give_the_same_loss(course, method, untrained):
    plain, *others = (each[method] for each in metrics(course, "scratch")["losses"].values())
    assert others == pytest.approx([plain] * 2, abs=1e-4) and abs(plain - untrained) > 0.005
