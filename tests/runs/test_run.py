"""The run folder, checkpoints and batches, around a model of two weights."""

import errno
import json
import threading

import pytest
import torch
from filelock import FileLock

from rlhf_nb import cli
from rlhf_nb.errors import InputError
from rlhf_nb.files import remove
from rlhf_nb.recipes.lesson import lessons, resolve
from rlhf_nb.recipes.run import LessonRun, stale_inputs
from rlhf_nb.runs.folder import finished, runs_report
from rlhf_nb.training import processes
from rlhf_nb.training.checkpoints import checkpoints
from rlhf_nb.training.optimiser import Optimiser


@pytest.fixture
def ran():
    """The lessons that were run for another's sake, with their parameters."""
    return []


@pytest.fixture
def lesson_run(ran):
    def stand_in(lesson, parameters):
        ran.append((lesson, parameters))
        (run := lesson_run(lesson, parameters)).finish({"name": f"run {len(ran)}"})
        return run.folder

    def lesson_run(lesson, given):
        return LessonRun(lessons()[lesson], resolve(lesson, given), stand_in)

    return lesson_run


@pytest.fixture
def begin(tmp_path, lesson_run):
    runs = []

    def begin(lesson="oaif", **given):
        while runs:
            runs.pop().release()
        defaults = {"profile": "tiny", "output_dir": tmp_path}
        defaults |= {"plain_checkpoints": False, "save_every": 2}
        runs.append(lesson_run(lesson, defaults | given))
        return runs[-1]

    yield begin
    for run in runs:
        run.release()


def new_stage(run, steps, name="toy"):
    torch.manual_seed(0)
    return run.stage(name, Optimiser(torch.nn.Linear(1, 1), 0.1), steps)


def train(run, steps, name="toy", stop=None):
    stage = new_stage(run, steps, name)

    def loop():
        for rows in stage.batches(range(5), 2):
            if stage.step == stop:
                raise KeyboardInterrupt
            x = torch.tensor(rows).float()[:, None] + torch.rand(2, 1)
            loss = stage.optimiser.backward((stage.optimiser.model(x) - x).square().mean())
            stage.optimiser.step()
            yield {"loss": loss}

    run.finish({"name": "toy"}, stage.track(loop()).history)
    return finished(run.folder)


def test_a_rerun_moves_the_old_folder_aside(begin, tmp_path):
    first, second = train(begin(), 1), train(begin(), 2)
    begin(), begin()  # a run that wrote nothing is not worth keeping
    assert [finished(tmp_path / f"oaif.{n}") for n in (1, 2, 3)] == [first, second, {}]
    assert sorted(p.name for p in tmp_path.glob("oaif*")) == ["oaif", "oaif.1", "oaif.2"]


def test_two_runs_cannot_write_one_folder(begin, lesson_run, tmp_path):
    first = begin()
    with pytest.raises(InputError, match="Another run is writing"):
        lesson_run("oaif", {"profile": "tiny", "output_dir": tmp_path})
    assert len(train(first, 1)["history"]) == 1


def test_a_lock_that_is_just_being_let_go_is_waited_for(begin, tmp_path):
    dying = FileLock(tmp_path / ".oaif.lock", thread_local=False)
    dying.acquire()
    threading.Timer(0.2, dying.release).start()
    assert len(train(begin(), 1)["history"]) == 1


def test_a_refused_resume_names_the_change_and_leaves_the_run_finished(begin, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text("one", encoding="utf-8")
    metrics = train(begin(data=data, beta=0.1), 4)
    with pytest.raises(InputError, match="beta was 0.1 and is now 0.2"):
        begin(data=data, beta=0.2, resume=True)
    with pytest.raises(InputError, match="past step 2"):
        train(begin(data=data, beta=0.1, resume=True), 2)
    data.write_text("two", encoding="utf-8")
    with pytest.raises(InputError, match="the content of data has changed"):
        begin(data=data, beta=0.1, resume=True)
    assert finished(tmp_path / "oaif") == metrics


def test_a_change_inside_a_saved_dataset_is_noticed(begin, tmp_path):
    shard = tmp_path / "saved" / "train" / "data-00000-of-00001.arrow"
    shard.parent.mkdir(parents=True)
    shard.write_bytes(b"one")
    train(begin(data=tmp_path / "saved"), 1)
    shard.write_bytes(b"two")
    with pytest.raises(InputError, match="the content of data has changed"):
        begin(data=tmp_path / "saved", resume=True)


def test_resuming_on_another_number_of_processes_is_refused(begin, tmp_path):
    train(begin(), 1)
    facts = tmp_path / "oaif" / "run.json"
    facts.write_text(json.dumps(json.loads(facts.read_bytes()) | {"processes": 2}), "utf-8")
    with pytest.raises(InputError, match="processes was 2 and is now 1"):
        begin(resume=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(begin, tmp_path, monkeypatch):
    def full(_, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    unbroken = train(begin(), 6)
    train(begin(), 2)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(torch, "save", full)
        train(begin(resume=True), 6)
    assert [p.name for p in (tmp_path / "oaif/checkpoints/toy").iterdir()] == ["step-2"]
    assert not finished(tmp_path / "oaif")
    assert train(begin(resume=True), 6)["fingerprint"] == unbroken["fingerprint"]


@pytest.mark.parametrize(("stage", "kept"), [("oaif", {2: 0, 4: 1, 5: 1}), ("toy", {4: 1, 5: 1})])
def test_two_checkpoints_keep_the_optimiser_and_only_a_main_stage_keeps_older_weights(
    begin, tmp_path, stage, kept
):
    train(begin(), 5, stage)
    saved = checkpoints(tmp_path / "oaif/checkpoints" / stage)
    assert {n: (p / "state.pt").exists() for n, p in saved.items()} == kept


def test_neighbours_stay_together_and_each_pass_still_holds_every_row(begin):
    first, second = new_stage(begin(), 2).batches(range(22), 22, together=4)
    assert first != second
    for rows in (first, second):
        assert sorted(rows) == list(range(22))
        assert all(rows[i - 1] == row - 1 for i, row in enumerate(rows) if row % 4)


def test_processes_share_out_each_pass_and_draw_their_own_random_numbers(begin, monkeypatch):
    stage, rows, draws = new_stage(begin(), 3), [], []
    monkeypatch.setattr(processes, "count", lambda: 2)
    for rank in (0, 1):
        monkeypatch.setattr(processes, "rank", lambda rank=rank: rank)
        for batch in stage.batches(range(12), 2):
            rows += batch
            draws.append(torch.rand(1).item())
    assert sorted(rows) == list(range(12)) and len(set(draws)) == 6


def test_a_missing_lesson_is_run_first_with_only_profile_folder_and_seed(
    begin, ran, tmp_path, capsys
):
    run = begin("ppo", seed=3, steps=9, model="tiny:llama")
    assert run.needs("relabel") == run.needs("relabel") == tmp_path / "relabel"
    assert ran == [("relabel", {"profile": "tiny", "output_dir": tmp_path, "seed": 3})]
    assert "needs relabel, which has no finished run here" in capsys.readouterr().out


def test_an_unfinished_run_or_one_of_another_profile_is_not_reused(begin, ran, tmp_path, capsys):
    new_stage(begin("relabel"), 1)
    begin("ppo").needs("relabel")
    train(begin("relabel", profile="laptop", output_dir=tmp_path / "other"), 1)
    begin("ppo", output_dir=tmp_path / "other").needs("relabel")
    assert len(ran) == 2 and "have other settings" in capsys.readouterr().out


def test_a_later_lesson_builds_on_the_default_run_unless_another_is_named(begin, ran, tmp_path):
    train(begin("relabel", noise=0.4), 2)
    assert begin("ppo").needs("relabel") == tmp_path / "relabel" and len(ran) == 1
    train(begin("relabel", noise=0.3), 3)
    assert begin("ppo").needs("relabel") == tmp_path / "relabel.2"
    for named in ("relabel", "relabel.1", tmp_path / "relabel.1"):
        assert begin("ppo", builds_on=named).needs("relabel") == tmp_path / named
    with pytest.raises(InputError, match="relabel.9, which is no finished run"):
        begin("ppo", builds_on="relabel.9").needs("relabel")
    assert len(ran) == 1


def test_on_resuming_a_setting_that_is_not_given_keeps_its_stored_value(
    begin, lesson_run, tmp_path
):
    run = begin(beta=0.3, max_grad_norm="null", steps=7, learning_rate=0.5)
    train(run, 1)
    run.release()
    again = lesson_run("oaif", {"output_dir": tmp_path, "resume": "true"})
    again.release()
    assert again.resuming and again.settings == run.settings.model_copy(update={"resume": True})
    assert begin(resume=True, passes=3).settings.steps is None
    assert begin().settings.beta != 0.3


def test_stale_output_is_named_and_made_again(begin, ran, tmp_path, capsys):
    run = begin("ppo")
    run.needs("relabel")
    train(run, 1)
    assert stale_inputs(run.folder) == []
    train(begin("relabel"), 1)
    assert stale_inputs(run.folder) == ["relabel"]
    assert begin("ppo", resume=True).needs("relabel") == tmp_path / "relabel.1"  # as it began
    remove(tmp_path / "relabel.1")
    with pytest.raises(InputError, match="relabel that this one builds on is gone"):
        begin("ppo", resume=True).needs("relabel")
    begin("vas").needs("ppo")
    assert ran[-1][0] == "ppo" and "stale: relabel has changed" in capsys.readouterr().out


def stopped(run, steps, at, name="toy"):
    with pytest.raises(KeyboardInterrupt):
        train(run, steps, name, stop=at)
    return run


def test_a_stopped_stage_goes_on_and_a_finished_one_trains_again(begin, capsys):
    unbroken = train(begin(), 6)["fingerprint"]
    run = stopped(begin(), 6, at=4)
    assert train(run, 6)["fingerprint"] == unbroken
    assert "Resuming toy after step 4" in capsys.readouterr().out
    assert new_stage(run, 6).step == 0 and "had finished" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["state.pt", "weights.safetensors", "progress.json"])
@pytest.mark.parametrize("harm", ["cut", "delete"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(begin, capsys, name, harm):
    unbroken = train(begin(), 6)["fingerprint"]
    folder = stopped(begin(), 6, at=4).folder / "checkpoints" / "toy"
    file = folder / "step-4" / name
    file.write_bytes(file.read_bytes()[:-9]) if harm == "cut" else file.unlink()
    (folder / "step-4 copy").mkdir()
    for stray in ("step-5", "step-notes.txt", "../.DS_Store"):
        (folder / stray).touch()
    assert train(begin(resume=True), 6)["fingerprint"] == unbroken
    printed = capsys.readouterr().out
    assert f"step-4: its {name} is" in printed and "Resuming toy after step 2" in printed
    assert (folder / "step-notes.txt").exists()


def test_resume_finds_an_unfinished_run_that_was_moved_aside(begin, capsys):
    stopped(begin(beta=0.1), 8, at=6)
    stopped(begin(beta=0.1), 8, at=2)
    assert "It was unfinished, with 6 steps saved" in capsys.readouterr().out
    stopped(begin(beta=0.3), 8, at=2)
    assert new_stage(begin(resume=True), 8).step == 2  # the latest, which is another experiment
    assert new_stage(begin(resume=True, beta=0.1), 8).step == 6


def test_an_earlier_lesson_that_was_stopped_is_resumed(begin, ran):
    stopped(begin("relabel"), 6, at=2)
    begin("ppo").needs("relabel")
    assert ran[0][1]["resume"] is True


@pytest.mark.parametrize("given_again", [False, True])
def test_a_run_can_be_moved_with_its_inputs_and_its_reward_mended(begin, tmp_path, given_again):
    def inputs(place):
        return {"reward_model": place / "mine/relabel/model", "judge": f"{place / 'r.py'}:f"}

    (tmp_path / "old/mine/relabel/model").mkdir(parents=True)
    (tmp_path / "old/r.py").write_text("def f(): 1 / 0", encoding="utf-8")
    stopped(begin(output_dir=tmp_path / "old/mine", **inputs(tmp_path / "old")), 6, at=2).release()
    new = (tmp_path / "old").rename(tmp_path / "new")
    again = {"output_dir": new / "mine", "resume": True} | inputs(new)
    again |= {} if given_again else {"reward_model": None}
    assert new_stage(begin(**again), 6).step == 2

    (new / "r.py").write_text("def f(): 1", encoding="utf-8")
    with pytest.raises(InputError, match="set accept_changes to 'judge'"):
        begin(**again)
    assert (
        "judge changed on the way"
        in train(begin(accept_changes="judge", **again), 6)["warnings"][0]
    )
    (new / "r.py").write_text("def f(): 2", encoding="utf-8")
    with pytest.raises(InputError, match="content of judge"):
        begin(**again)


def test_a_finished_run_keeps_of_large_checkpoints_only_what_is_needed(begin, monkeypatch):
    monkeypatch.setattr("rlhf_nb.training.checkpoints._LARGE", 0)
    unbroken, run = train(begin("ppo"), 8, "ppo")["history"], begin("ppo")
    for name in ("hacked", "kl_alone", "ppo"):
        train(run, 6, name)
    steps = {s.name: [*checkpoints(s)] for s in run.folder.glob("checkpoints/*")}
    assert steps == {"hacked": [6], "kl_alone": [6], "ppo": [6]}
    assert [*run.folder.rglob("state.pt")] == [run.folder / "checkpoints/ppo/step-6/state.pt"]
    assert train(begin("ppo", resume=True), 8, "ppo")["history"] == unbroken


def test_a_second_result_is_shown_beside_the_first_which_is_kept(begin, tmp_path, capsys):
    begin().finish({"name": "warm", "before": 0.5, "after": 0.6})
    run = begin(beta=0.3)
    for after in (0.7, 0.8):
        run.finish({"name": "warm", "before": 0.5, "after": after})
    this, second, first = capsys.readouterr().out.splitlines()[-3:]
    assert "0.80" in this and "beta = 0.3" in this and "0.70" in second
    assert first.startswith("oaif.1") and "0.60" in first and "beta" not in first


def test_the_list_of_runs_removes_only_what_is_superseded(begin, tmp_path):
    train(begin(), 1), train(begin(), 1), stopped(begin(), 6, at=2), train(begin(), 1)
    begin("vas", reward_model=tmp_path / "oaif.2/training")
    stopped(begin(), 6, at=2)
    states = dict(line.split()[:2] for line in runs_report(tmp_path).splitlines()[1:-2])
    assert states == {
        "oaif": "running",
        "oaif.1": "superseded",
        "oaif.2": "superseded,",  # but in use
        "oaif.3": "unfinished",
        "oaif.4": "finished",
        "vas": "unfinished",
    }
    assert cli.main(["runs", str(tmp_path), "--remove-superseded"]) == 0
    assert {path.name for path in tmp_path.glob("[a-z]*")} == states.keys() - {"oaif.1"}


def left_after_clearing(root):
    assert cli.main(["runs", str(root), "--remove-superseded"]) == 0
    return sorted(path.name for path in root.glob("[a-z]*"))


def test_the_default_run_outlives_an_experiment_that_came_after_it(begin, tmp_path):
    for given in ({}, {}, {"noise": 0.4}, {"noise": 0.3}):
        train(begin("relabel", **given), 1)
    assert left_after_clearing(tmp_path) == ["relabel", "relabel.2"]


@pytest.mark.parametrize("place", ["here", "elsewhere"])
@pytest.mark.parametrize("how", ["model", "builds_on"])
def test_a_run_that_another_rests_on_stays(begin, tmp_path, place, how):
    here = tmp_path / "here"
    train(begin("relabel", output_dir=here), 1)
    source = here / "relabel" / ("training" if how == "model" else "")
    user = begin("ppo", output_dir=tmp_path / place, **{how: source})
    if how == "builds_on":
        user.needs("relabel")
    train(user, 1)
    for steps in (2, 3):
        train(begin("relabel", output_dir=here), steps)
    assert {"relabel.1", "relabel.2"} & {*left_after_clearing(here)} == {"relabel.1"}
    remove(user.folder)
    assert left_after_clearing(here) == ["relabel"]


@pytest.mark.parametrize("name", ["notes.txt", "training/notes.txt"])
def test_a_run_with_a_file_of_the_users_in_it_stays(begin, tmp_path, name):
    train(begin(), 1)
    (tmp_path / "oaif" / name).write_text("mine", encoding="utf-8")
    train(begin(), 2)
    assert f"holds your {name}" in runs_report(tmp_path)
    assert left_after_clearing(tmp_path) == ["oaif", "oaif.1"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reward", "r.py:f"),
        ("judge", "r.py:f"),
        ("judge", "judge.toml"),
        ("trust_remote_code", True),
        ("push_to", "me/it"),
    ],
)
def test_what_runs_code_or_sends_must_be_given_again_to_resume(
    begin, tmp_path, monkeypatch, name, value
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rlhf_nb.training.run.check_push", lambda repo: None)
    for file in ("r.py", "judge.toml"):
        (tmp_path / file).write_text("def f(): 1", encoding="utf-8")
    stopped(begin(**{name: value}), 6, at=2)
    with pytest.raises(InputError, match=f"give {name} again"):
        begin(resume=True)
    assert new_stage(begin(resume=True, **{name: value}), 6).step == 2
