"""Lessons 06, 07 and 09 on a user's data: refusals, resuming, two processes and `full`."""

import math

import pytest

from rlhf_nb.course import data_file
from rlhf_nb.errors import InputError
from rlhf_nb.recipes.lesson import resolve
from rlhf_nb.records import read_jsonl
from rlhf_nb.tasks import task_for

TRL_REWARD = """\
def digits(completions, answer, **kwargs):
    return [sum(map(str.isdigit, c)) + len(c) / 100 for c, _ in zip(completions, answer)]
"""


@pytest.fixture
def own(course, pairs, length_reward):
    sums = [{"question": f"{i} + 1?", "answer": f"{i} + 1\n#### {i + 1}"} for i in range(40)]
    data, reward = course.file("pairs.jsonl", pairs[:60]), course.file("trl_reward.py", TRL_REWARD)
    return {
        "dpo": {"data": data},
        "grpo": {"data": course.file("sums.jsonl", sums), "reward": f"{reward}:digits"},
        "overopt": {"data": data, "reward": length_reward, "warm_start": False},
    }


@pytest.mark.parametrize("lesson", ["dpo", "grpo", "overopt"])
def test_a_resumed_run_is_the_unbroken_one(course, own, lesson):
    course.run(lesson, "broken", **own[lesson])
    resumed = course.run(lesson, "broken", steps=4, resume=True, **own[lesson])
    assert resumed.outcome() == course.run(lesson, "whole", steps=4, **own[lesson]).outcome()
    assert len(resumed.metrics["history"]) == 4


def test_three_lessons_on_two_processes(course, own):
    assert course.start(own, "two", "--processes", "2").wait() == 0, course.log
    for lesson, given in own.items():
        two = course.open(lesson, "two").metrics
        assert two["processes"] == 2
        if lesson != "grpo":  # whose processes each draw samples of their own
            one = course.run(lesson, "one", batch_size=8, **given).metrics
            losses = [[step["loss"] for step in each["history"]] for each in (one, two)]
            assert losses[0] == pytest.approx(losses[1], abs=1e-4), lesson


def test_offline_dpo_needs_no_reward_and_is_set_beside_the_longer_reply(course, pairs):
    tie = {"prompt": "Same?", "chosen": "Yes.", "rejected": "Yes."}
    held = [{"prompt": f"Held {i}?", "chosen": "So sorry!", "rejected": "No."} for i in range(3)]
    files = {
        "data": [*pairs[:3], *(tie | {"prompt": p} for p in "ABC")],
        "eval_data": [*held, tie | {"prompt": "Also?"}],
    }
    files = {name: course.file(f"{name}.jsonl", rows) for name, rows in files.items()}
    run = course.run("dpo", warm_start=False, **files)
    metrics, ties = run.metrics, sum(row["chosen"] == "Yes." for row in run["splits"].train)
    assert metrics["history"][0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert metrics["pairs"] == {
        "pairs": len(run["splits"].train) - ties,
        "left out: the sides read alike": ties,
    }
    assert "implicit reward" in metrics["headline"]["name"]
    assert metrics["headline"]["before"] == (3 + 0.5) / 4


def test_a_reward_labels_the_pairs_afresh_and_ipo_starts_at_its_target(course, own, length_reward):
    run = course.run("dpo", reward=length_reward, loss="ipo", beta=0.25, **own["dpo"])
    assert all(len(p.chosen.reply) >= len(p.rejected.reply) for p in run["pairs"])
    assert run.metrics["pairs"]["swapped by the labeller"] > 0
    assert run.metrics["history"][0]["loss"] == pytest.approx(4, abs=1e-2)


@pytest.mark.parametrize(
    ("lesson", "said"), [("dpo", "'chosen' is missing"), ("grpo", "no answer"), ("overopt", "gold")]
)
def test_bare_prompts_are_refused_before_any_training(course, lesson, said):
    data = course.file("prompts.jsonl", [{"prompt": f"Why {i}?"} for i in range(20)])
    with pytest.raises(InputError, match=said):
        course.run(lesson, data=data)
    assert not list(course.root.glob("runs/*/checkpoints"))


def test_a_gold_reward_with_gaps_is_refused(course, own):
    source = "def gaps(prompts, replies):\n    return [None, *map(len, replies[1:])]\n"
    with pytest.raises(InputError, match=r"no score to \d+ replies"):
        course.run("overopt", **own["overopt"] | {"reward": f"{course.file('a.py', source)}:gaps"})


def test_the_shipped_pool_is_of_the_prompts_and_sizes_that_the_profile_asks_for():
    from rlhf_nb.recipes.overopt.pool import _wanted

    wanted = _wanted(task_for(resolve("overopt", {})))
    assert [
        (row["split"], row["prompt"], len(row["replies"]))
        for row in read_jsonl(data_file("desk/pool.jsonl"))
    ] == [(name, row["prompt"], each) for name, (rows, each) in wanted.items() for row in rows]


@pytest.mark.parametrize("lesson", ["dpo", "grpo", "overopt"])
def test_the_full_profile_runs_with_tiny_stand_ins(course, own, reward_model, lesson):
    sizes = {"profile": "full", "model": "tiny:llama", "max_length": 96, "steps": 1}
    sizes |= {
        "dpo": {"top_blocks": 2},
        "grpo": {"samples_per_prompt": 2},
        "overopt": {"proxy_model": "tiny:gpt_neox", "reward_model": reward_model},
    }[lesson]
    run = course.run(lesson, data=own[lesson]["data"], **sizes)
    assert len(run.metrics["history"]) == 1 and run.rows("heldout.jsonl")
