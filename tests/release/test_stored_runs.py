"""Runs that earlier commits stored open, export and resume with today's package and notebooks."""

import json
import shutil

import pytest
from datasets import load_from_disk
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf_nb import InputError, cli
from rlhf_nb.models import tiny
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.export import export
from rlhf_nb.recipes.lesson import Lesson
from rlhf_nb.recipes.run import stale_inputs
from rlhf_nb.records import read_jsonl, read_rows
from rlhf_nb.records.labels import Labels
from rlhf_nb.training import SavedRun
from tests.release import stored
from tests.release.stored import GAVE, NEWER, OLDER

OTHER_DEFAULTS = {
    "learning_rate": 0.123,
    "batch_size": 6,
    "max_length": 96,
    "max_grad_norm": 0.01,
    "lora_alpha": 5,
    "temperature": 1.3,
    "save_every": 7,
}
both = pytest.mark.parametrize("commit", GAVE)


@pytest.fixture
def runs(commit, tmp_path):
    yield (folder := stored.unpack(stored.read_archive(commit), tmp_path.resolve() / "runs"))
    shutil.rmtree(folder)


@pytest.fixture
def as_released(commit):
    return lambda name: pytest.approx(GAVE[commit]["outputs"][name], rel=1e-3, abs=1e-4)


def results(commit):
    """Each run that has a model to export, and that model."""
    ends = ("adapter", "policy", "reward_model")
    return {n.rpartition("/")[0]: n for n in GAVE[commit]["outputs"] if n.endswith(ends)}


@both
def test_what_is_read_is_what_was_stored(commit, runs):
    for lesson, headline in GAVE[commit]["headlines"].items():
        raw = (runs / lesson / "metrics.json").read_bytes()
        written, run = json.loads(raw), SavedRun(runs / lesson)
        settings = written.pop("settings")
        settings.pop("desk", None)
        if lesson == "relabel":  # which now names what was then the default
            settings["reward_template"] = "{reply}\nThe tone of this reply is"
        assert run.metrics["headline"] == headline and written.items() <= run.metrics.items()
        assert settings.items() <= run.settings.items() and "desk" not in run.settings
        assert stale_inputs(runs / lesson) == []
        if name := results(commit).get(lesson):
            assert run.result == runs / name
        assert (runs / lesson / "metrics.json").read_bytes() == raw


@both
def test_stored_models_give_the_numbers_that_they_gave(commit, runs, as_released):
    for name in GAVE[commit]["outputs"]:
        assert stored.outputs(stored.kind_of(name), runs / name) == as_released(name), name


@both
def test_stored_relabelled_data_reads_whole(commit, runs):
    path = runs / "relabel" / "relabelled.jsonl"
    written = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert len(written) == GAVE[commit]["relabelled"] and list(read_jsonl(path)) == written
    assert load_from_disk(path.with_suffix(""))["train"].to_list() == written
    for source in (path, path.with_suffix("")):
        for row, was in zip(read_rows(source, "pairs"), written, strict=True):
            assert was.items() <= row.items()


@both
def test_stored_labels_read_whole_and_outlast_a_new_one(commit, runs):
    path, sides = runs / "labels.jsonl", ("prompt", "chosen", "rejected")
    labels = GAVE[commit]["labels"]
    decided = [[row[key] for key in sides] for row in labels if row["label"] != "tie"]
    assert [[row[key] for key in sides] for row in read_rows(path, "pairs")] == decided
    Labels(path).put("Is it free?", "It is!", "Look it up.")
    *kept, new = Labels(path).read().values()
    assert new["prompt"] == "Is it free?"
    for row, was in zip(kept, labels, strict=True):
        assert was.items() <= row.items()


@both
def test_the_workbench_opens_stored_runs_and_their_checkpoints(course, commit, runs, as_released):
    def workbench(folder):
        given = {"profile": "tiny", "precision": "float32", "output_dir": folder}
        return course.run("workbench", short=False, **given)["bench"]

    bench, gave = workbench(runs), GAVE[commit]
    assert bench.runs.keys() == gave["headlines"].keys() - {"foundations", "compare", "own/dpo"}
    policies = bench.players()["policies"] | bench.players("oaif")["policies"]
    names = {"PPO": "ppo/policy", "OAIF": "oaif/adapter"}
    if commit == OLDER:
        names["PPO, hacked"] = "ppo/checkpoints/hacked/step-1"
    else:
        policies |= bench.players("grpo")["policies"]
        policies["own"] = workbench(runs / "own").players()["policies"]["offline DPO"]
        names |= {"offline DPO": "dpo/adapter", "GRPO": "grpo/adapter", "own": "own/dpo/adapter"}
    for label, name in names.items():
        samples = policies[label].encode(stored.ROWS)
        assert policies[label].logprobs(samples)[samples.mask].tolist() == as_released(name), name
    texts = [[row[key] for row in stored.ROWS] for key in ("prompt", "reply")]
    assert bench.rewards["reward model"](*texts).tolist() == as_released("relabel/reward_model")
    assert bench.rewards["rubric"](*texts).isfinite().all()
    assert len(bench.steering()["guide"].models) == 2
    assert list(read_jsonl(runs / "labels.jsonl")) == gave["labels"]


@both
def test_stored_runs_export_plain_models_that_give_the_same_numbers(commit, runs, as_released):
    with pytest.raises(InputError, match="nothing to merge"):
        export(runs / "vas", runs / "exported")
    for lesson in results(commit):
        export(runs / lesson, runs / "exported" / lesson)
    for lesson in results(commit):
        shutil.rmtree(runs / lesson)
    for lesson, name in results(commit).items():
        kind, target = stored.kind_of(name), runs / "exported" / lesson
        plain = AutoModelForSequenceClassification if kind is Classifier else AutoModelForCausalLM
        assert not plain.from_pretrained(target, output_loading_info=True)[1]["missing_keys"]
        assert stored.outputs(kind, target) == as_released(name), name


@pytest.mark.parametrize(
    ("commit", "a", "b", "own_judge"),
    [
        (OLDER, "ppo", "vas", False),
        (OLDER, "oaif", "compare", True),
        (NEWER, "ppo", "vas", True),
        (NEWER, "compare", "dpo", True),
        (NEWER, "grpo", "oaif", True),
        (NEWER, "own/dpo", "ppo", False),
    ],
)
def test_stored_runs_go_through_versus(runs, a, b, own_judge, length_reward, capsys):
    words = ["versus", runs / a, runs / b, "--output-dir", runs / "out"]
    words += [] if own_judge else ["--judge", length_reward]
    assert cli.main(list(map(str, words))) == 0, capsys.readouterr().err
    asked = {row["prompt"] for row in read_jsonl(runs / a / "heldout.jsonl")}
    assert {row["prompt"] for row in read_jsonl(runs / "out/replies.jsonl")} == asked
    result = json.loads((runs / "out/versus.json").read_bytes())
    assert result["prompts"] == len(asked)
    assert (result["a"]["kl"] is not None) == ({a, b} == {"ppo", "vas"})  # one start


@pytest.mark.parametrize("commit", [NEWER])
def test_a_stored_sweep_counts_as_finished(runs, capsys):
    assert cli.main([*GAVE[NEWER]["sweep"], "--output-dir", str(runs / "sweep")]) == 0
    assert capsys.readouterr().out.count("already finished") == 2


@pytest.mark.parametrize("commit", [OLDER])
def test_a_run_on_the_desk_without_notes_is_not_resumed(course, runs):
    for lesson in GAVE[OLDER]["resumed"]:
        was = (runs / lesson / "metrics.json").read_bytes()
        with pytest.raises(InputError, match="desk was 'messages', which is gone. Start afresh"):
            course.run(lesson, short=False, output_dir=runs, profile="tiny", resume=True)
        assert (runs / lesson / "metrics.json").read_bytes() == was


@pytest.fixture
def stored_bases(runs, monkeypatch):
    """Stand the runs' own copies in for the tiny models, which each CPU builds differently.

    Of its base, the reward model keeps only the embeddings. The policies use their warm start.
    """
    copies = {"llama": "evaluator/adapter/base", "gpt_neox": "relabel/reward_model"}
    bases = {name: shutil.copytree(runs / at, runs / "bases" / name) for name, at in copies.items()}
    build = tiny.tiny_model
    monkeypatch.setattr(tiny, "tiny_model", lambda name: bases.get(name) or build(name))


@pytest.fixture
def other_defaults(monkeypatch):
    usual = Lesson.defaults

    def changed(lesson, given):
        return usual(lesson, given) | {k: v for k, v in OTHER_DEFAULTS.items() if k in lesson.takes}

    monkeypatch.setattr(Lesson, "defaults", changed)


@pytest.mark.usefixtures("stored_bases", "other_defaults")
@pytest.mark.parametrize(("commit", "name"), [(NEWER, name) for name in GAVE[NEWER]["resumed"]])
def test_a_stored_run_resumes_with_its_own_settings_as_it_did(course, runs, name):
    def histories():
        paths = folder.glob("training/*.json")
        return {path.stem: json.loads(path.read_bytes())["history"] for path in paths}

    folder = runs / name
    was, stages, went_on = SavedRun(folder).metrics, histories(), GAVE[NEWER]["resumed"][name]
    done = len(was["history"])
    given = {"profile": "tiny", "resume": True, "steps": done + len(went_on)}
    course.run(folder.name, short=False, output_dir=folder.parent, **given)

    now, expected = SavedRun(folder).metrics, was["settings"] | given
    assert {name: now["settings"][name] for name in expected} == expected
    assert not list(folder.parent.glob("*.1")), "a run was moved aside and started afresh"
    assert now["history"][:done] == was["history"]
    assert {name: histories()[name][: len(old)] for name, old in stages.items()} == stages
    for key in went_on[0].keys() & {"step", "loss", "learning_rate", "beta"}:
        released = pytest.approx([step[key] for step in went_on], rel=1e-2, abs=1e-5)
        assert [step[key] for step in now["history"][done:]] == released, key
