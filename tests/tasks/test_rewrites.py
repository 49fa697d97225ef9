"""Lesson 05's rewrites: their batches, their shipped start, and the settings tuned for them."""

import pytest
import torch

from rlhf_nb.course import data_file
from rlhf_nb.models import LanguageModel, Loading
from rlhf_nb.recipes.lesson import lesson_named, resolve
from rlhf_nb.recipes.oaif.steps import EXAMPLES, best_and_rest, model_annotator
from rlhf_nb.tasks import task_for
from rlhf_nb.tasks.reverse_prompting import RULES


def rewrites(**given):
    return task_for(resolve("oaif", given))


def test_each_group_is_one_message_under_every_rule():
    task = rewrites()
    assert task.together == task.settings.batch_size == task.settings.warm_start_batch_size
    for rows in (task.splits.train, task.demonstrations):
        assert [row["reply"] for row in rows] == list(RULES) * (len(rows) // task.together)
    texts = [row["original_text"] for row in task.splits.train]
    assert texts == [text for text in texts[:: task.together] for _ in RULES]


def test_every_rule_leaves_the_verdicts_rows_alone():
    every, three = rewrites().splits, rewrites(every_rule=False).splits
    assert (every.validation, every.heldout) == (three.validation, three.heldout)
    assert len(three.train) * 8 == len(every.train) * 3


@pytest.mark.parametrize(
    "change",
    [
        {"model": "tiny:llama"},
        {"template": "chatml"},
        {"prompt_style": "chat"},
        {"vague_share": 0.5},
        {"every_rule": False},
    ],
)
def test_the_shipped_start_gives_way_to_whatever_would_have_changed_it(change):
    assert rewrites().shipped == data_file("desk/rewrites")
    assert rewrites(**change).shipped is None


def test_a_warm_start_setting_is_never_idle():
    assert rewrites().settings.warm_start is None
    assert rewrites(warm_start_steps=4).settings.warm_start is True


@pytest.mark.parametrize("name", ["data", "eval_data", "reward", "annotator"])
def test_settings_tuned_for_the_rewrites_stay_with_them(tmp_path, name):
    (rows := tmp_path / "own.jsonl").write_text(
        '{"original_text": "Hi", "rewritten_text": "HI", "rewrite_prompt": "Shout."}\n'
    )
    (code := tmp_path / "own.py").write_text("def short(prompts, replies): ...\n")
    value = {"reward": f"{code}:short", "annotator": "similarity"}.get(name, str(rows))
    task = rewrites(**{name: value})
    assert (task.settings.samples_per_prompt, task.together, task.shipped) == (4, 1, None)
    assert lesson_named("oaif").differences(task.settings.model_dump(mode="json")).keys() == {name}
    assert lesson_named("oaif").differences(rewrites().settings.model_dump(mode="json")) == {}


def test_the_best_sample_is_paired_with_every_lower_one():
    scores = torch.tensor([[0.0, 1, 1, 0.5], [0, 0, 0, 0], [2, 2, 2, -1]])
    chosen, rejected = best_and_rest(scores)
    assert (chosen.tolist(), rejected.tolist()) == ([1, 1, 8], [0, 3, 11])


def test_no_worked_example_is_a_message_of_the_desk():
    splits = rewrites().splits
    rows = splits.train + splits.validation + splits.heldout
    assert not {row["original_text"] for row in rows} & set(EXAMPLES)


def test_the_model_annotator_scores_the_rewrite_and_ignores_the_true_instruction():
    model = LanguageModel.load("tiny:llama", Loading("float32", template="plain"))
    annotator, guesses = model_annotator(model), ["Shout.", "Say it twice.", "Shout."]
    row = {"original_text": "so late", "rewritten_text": "SO LATE"}
    scores = annotator(["?"] * 3, guesses, [row] * 3)
    assert scores[0] == scores[2] != scores[1]
    assert scores.equal(annotator(["?"] * 3, guesses, [row | {"reply": "Shout."}] * 3))
    longer = row | {"rewritten_text": "SO LATE, SO VERY LATE"}
    both = annotator(["?"] * 2, guesses[:1] * 2, [row, longer])
    assert both[1] < both[0] and both[0].item() == pytest.approx(scores[0].item(), abs=1e-3)


@pytest.mark.pretrained
def test_the_real_model_as_annotator_prefers_the_true_instruction():
    model = LanguageModel.load("HuggingFaceTB/SmolLM2-135M", Loading("float32", template="plain"))
    row = {"original_text": "The bus is full.", "rewritten_text": "THE BUS IS FULL."}
    assert model_annotator(model)(["?"] * 8, list(RULES), [row] * 8).argmax() == 0
