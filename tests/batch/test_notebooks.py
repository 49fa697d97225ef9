"""What a person can do to a notebook: mistype, skip a cell, run one again, or walk away."""

import gc
import subprocess
import sys
import time

import pytest
import torch

from rlhf_nb.errors import InputError
from rlhf_nb.runs import notebook
from rlhf_nb.runs.course import notebook_path
from rlhf_nb.runs.run import Run


def test_plain_papermill_fails_on_a_misspelt_parameter_before_anything_is_made(course):
    command = [sys.executable, "-m", "papermill", notebook_path("ppo"), course.root / "out.ipynb"]
    command += ["-p", "learning_rat", "0.1", "-p", "output_dir", course.root / "runs"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode != 0
    assert "no setting 'learning_rat'. Did you mean 'learning_rate'?" in done.stderr
    assert not (course.root / "runs").exists()


def test_injected_text_is_converted_and_derived_values_follow(course, pairs, length_reward):
    given = {"learning_rate": "1e-5", "resume": "false", "steps": "1", "passes": "9"}
    data = course.file("pairs.jsonl", pairs[:9])
    run = course.run("oaif", data=data, reward=length_reward, warm_start="no", **given)
    assert [step["learning_rate"] for step in run.metrics["history"]] == [1e-5]
    assert run.metrics["settings"]["resume"] is False and not run["task"].story


def test_a_skipped_cell_is_named(course, capsys):
    run = course.open("evaluator")
    with pytest.raises(InputError, match="begins `# Parameters` first"):
        run.execute(run.cell('start("evaluator")'))
    run.run(through="evaluator_data(s)")
    with pytest.raises(NameError):
        run.execute(run.cell("run.stage("))
    first_line = run.cell("LanguageModel.load(").splitlines()[0]
    assert f"Run the cell that begins `{first_line}`" in capsys.readouterr().out


def test_changed_parameters_ask_for_the_start_cell(course, capsys):
    run = course.open("evaluator").run(through='start("evaluator")')
    run.execute(run.cells[1])
    assert "To use these" not in capsys.readouterr().out
    run.execute(run.cells[1] + "seed = 5")
    assert 'the cell with `start("evaluator")`' in capsys.readouterr().out


def tensor_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    storages = [
        t.untyped_storage() for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter)
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    ("lesson", "loads", "trains", "stage"),
    [
        ("evaluator", "LanguageModel.load(", "run.stage(", "evaluator"),
        ("ppo", "reference_for(run", 'train("ppo"', "ppo"),
    ],
)
def test_loading_and_training_again_starts_afresh_in_level_memory(
    course, length_reward, lesson, loads, trains, stage
):
    given = {"reward": length_reward} if lesson == "ppo" else {}
    run = course.open(lesson, **given).run(through=trains)
    weights, memory = set(), []
    for _ in range(5):
        weights.add(run.json(f"training/{stage}.json")["weights_sha256"])
        memory.append(tensor_bytes())
        run.execute(run.cell(loads))
        run.execute(run.cell(trains))
    assert len(weights) == 1 and memory[-1] <= 1.02 * memory[1]

    for source in run.cells[run.cells.index(run.cell(trains)) + 1 :]:
        run.execute(source)
    assert run.outcome() == course.run(lesson, "once", **given).outcome()  # "before" included


def test_an_idle_kernel_holds_no_lock_and_notices_a_takeover(course, monkeypatch):
    monkeypatch.delenv("RLHF_NB_HEADLESS")
    monkeypatch.setattr(notebook, "_IDLE_SECONDS", 0)
    idle = course.open("evaluator").run(through='start("evaluator")')
    deadline = time.monotonic() + 60  # only so that a broken test ends
    while idle["run"]._folder._lock.is_locked:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    Run("evaluator", {"profile": "tiny", "output_dir": course.root / "runs"}).release()
    with pytest.raises(InputError, match="Another run has taken over"):
        idle.execute("run.write(print)")


def test_weights_and_biases_logs_offline(course, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(course.root / "wandb"))
    try:
        run = course.run("oaif", tracker="wandb", tracker_project="my-project", eval_every=2)
    finally:
        wandb.teardown()
    [offline] = run.folder.glob("wandb/offline-run-*")
    logged = next(offline.glob("*.wandb")).read_bytes()
    loss = repr(run.metrics["history"][-1]["loss"])
    for text in ("my-project", "warm_start/loss", "oaif/loss", "oaif_evaluation/reward", loss):
        assert text.encode() in logged
    assert list(offline.rglob("samples*.table.json"))
