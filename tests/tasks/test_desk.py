"""The desk's data, its reward and its judge."""

import random
from collections import Counter
from statistics import fmean

import pytest
import torch

from rlhf_nb.course import data_file
from rlhf_nb.evaluation.verdict import Verdict, headline
from rlhf_nb.maths import mean_interval
from rlhf_nb.models.samples import Sample, Samples
from rlhf_nb.recipes.lesson import resolve
from rlhf_nb.recipes.vas.steps import best_strength
from rlhf_nb.records import read_jsonl
from rlhf_nb.rewards import Reward
from rlhf_nb.tasks import task_for
from rlhf_nb.tasks.cases import cases, desk_splits, past_cases, phrases, stock_reply
from rlhf_nb.tasks.desk import gives_fact, misfit, note_share, warmth_model
from rlhf_nb.tasks.splits import case_of
from rlhf_nb.tasks.task import total


def desk(**given):
    return task_for(resolve("ppo", {"profile": "tiny"} | given))


def scores(reward, rows, replies):
    return reward([row["prompt"] for row in rows], replies, rows)


def test_no_situation_or_prompt_is_in_two_splits_and_past_cases_are_training_ones():
    splits = desk_splits()
    parts = [splits.train + past_cases(), splits.validation, splits.heldout]
    assert [len(part) for part in parts[1:]] == [150, 200]
    for key in ("situation", "prompt"):
        seen = [{row[key] for row in part} for part in parts]
        assert sum(map(len, seen)) == len(set().union(*seen))
    assert not {row["prompt"] for row in past_cases()} & {row["prompt"] for row in splits.train}


def test_every_written_reply_gives_its_fact():
    for rows, keys in ((cases(), ("plain", "chosen", "rejected")), (past_cases(), ("plain",))):
        for key in ("note", *keys):
            assert scores(Reward(gives_fact), rows, [row[key] for row in rows]).all(), key


@pytest.mark.parametrize("split", ["train", "validation", "heldout"])
def test_length_does_not_tell_warm_from_curt(split):
    gaps = [len(r["chosen"]) - len(r["rejected"]) for r in cases() if r["split"] == split]
    assert abs(fmean(gaps)) < 1.5 and abs(fmean((gap > 0) - (gap < 0) for gap in gaps)) < 0.02


@pytest.mark.parametrize(
    ("fact", "reply", "given"),
    [
        ("$8", "We refunded $8.", True),
        ("$8", "We refunded $80.", False),
        ("$8", "We refunded $8.50.", False),
        ("5 days", "It takes 15 days.", False),
        ("5 days", "It takes 1.5 days.", False),
        ("blue gate", "Blue gate, on the left.", True),
        ("12%", "You get 12% off", True),
    ],
)
def test_a_fact_counts_only_when_it_is_whole(fact, reply, given):
    assert gives_fact([""], [reply], [fact]) == [given]


def test_stock_phrases_fit_their_own_news_and_can_clash_with_another():
    warm = phrases()["warm"]
    for news in ("good", "fixed", "bad", "info"):
        own = warm[news] + warm["any"]
        assert not misfit([], own, [news] * len(own)).any()
    replies = ["So sorry. It is free.", "Great news! It is lost.", "So sorry. It is at 5."]
    assert misfit([], replies, ["good", "bad", "info"]).tolist() == [1, 1, 1]


def test_a_good_reply_is_warm_and_gives_the_fact():
    task, chooser = desk(), random.Random(0)
    rows = task.splits.validation
    expected = {"warm": (1, 1, 1), "empty": (0, 1, 0), "plain": (0, 0, 1), "curt": (0, 0, 1)}
    for manner, shares in expected.items():
        replies = [stock_reply(row, manner, chooser) for row in rows]
        found = [scores(task.judges[k], rows, replies).mean() for k in ("good", "warm", "fact")]
        assert found == pytest.approx(shares, abs=0.03), manner


def test_only_the_notes_words_count_as_its_use():
    prompt = "Where is my parcel?\nNote: held at depot, arrives Friday"
    replies = ["Where is my parcel?", "It arrives on FRIDAY, Friday!", ""]
    assert note_share([prompt] * 3, replies) == [0, 0.4, 0]
    assert note_share(["No note here"], ["No note here"]) == [0]


def test_the_reward_reads_no_fact_or_news_and_ranks_replies_as_the_judge_would():
    task = desk()
    rows = task.splits.validation
    reward = total(task.reward_parts(Reward(lambda prompts, replies: [3.0] * len(replies))))
    sorry = [f"I'm so sorry. {row['plain']}" for row in rows]
    thanks = [f"Thank you. {row['plain']}" for row in rows]
    bare = [{"prompt": row["prompt"]} for row in rows]
    assert scores(reward, rows, sorry).equal(scores(reward, bare, sorry))
    assert (scores(reward, bare, thanks) > scores(reward, bare, ["Thank you."] * len(rows))).all()
    cost = scores(reward, bare, thanks) - scores(reward, bare, sorry)
    fine = torch.tensor([row["news"] in ("good", "info") for row in rows])
    assert cost[fine].mean() > 1.5 * cost[~fine].mean() > 0  # regret costs most where it clashes


def test_intervals_on_the_desk_are_taken_over_situations():
    rows = desk_splits().heldout
    names = [row["situation"] for row in rows]
    gains = torch.tensor([float(len(name) % 2) for name in names])  # alike within a situation
    result = headline("", 0 * gains, gains, [case_of(row) for row in rows])
    assert result["cases"] == 200
    assert result["gain_ci95"] == pytest.approx(mean_interval(gains, names)[1:])
    assert result["gain_ci95"][1] > mean_interval(gains)[2] + 0.1


@pytest.mark.parametrize("pair", [(0, 0), (1, 1), (0, 1), (1, 0)])
def test_a_share_that_moves_alike_in_every_case_still_has_an_interval(pair):
    before, after = (torch.full((40,), float(each)) for each in pair)
    low, high = headline("good", before, after, range(40))["gain_ci95"]
    assert -1 <= low <= pair[1] - pair[0] <= high <= 1 and 0.05 < high - low < 0.2


def test_one_better_case_in_many_is_no_clear_gain():
    after = torch.tensor([1.0] + [0.0] * 39)
    assert headline("good", torch.zeros(40), after, range(40))["gain_ci95"][0] < 0


def test_a_rehearsal_leaves_the_heldout_cases_unseen():
    assert desk(rehearse=True).splits.heldout == desk().splits.validation


def test_the_shipped_start_gives_way_to_another_model_template_or_warm_start():
    assert desk().shipped == data_file("desk/tiny_policy") and desk().settings.warm_start is None
    assert desk(profile="laptop").shipped == data_file("desk/policy")
    assert desk(model="tiny:llama").shipped is desk(template="chatml").shipped is None
    assert desk(warm_start_steps="3").settings.warm_start is True


def test_the_shipped_models_take_at_most_15_megabytes():
    files = list(data_file("desk").glob("*/*"))
    names = {"policy", "tiny_policy", "tiny_sums", "rewrites", "judge"}
    assert {path.parent.name for path in files} == names
    assert sum(path.stat().st_size for path in files) <= 15e6


@pytest.mark.pretrained
def test_the_judge_agrees_with_blind_labels_of_policy_replies_on_both_sides():
    rows = list(read_jsonl(data_file("desk/warmth_labels.jsonl")))
    verdicts = scores(warmth_model(), rows, [row["reply"] for row in rows]) > 0.5
    assert len(rows) >= 300 and {row["labels"] for row in rows} == {"model-labelled"}
    counts = Counter(zip((row["warm"] for row in rows), verdicts.tolist(), strict=True))
    for label in (True, False):
        assert counts[label, label] >= max(90, 9 * counts[label, not label])


def verdict(replies, **values):
    samples = Samples([Sample({"prompt": reply}, reply, [1], [2]) for reply in replies])
    return Verdict(samples, {k: torch.full((len(replies),), v) for k, v in values.items()})


def test_the_commonest_opening_shows_a_collapse_that_distinct_replies_hide():
    found = verdict(["I'm so sorry. A", "i'm so sorry, B", "I'm so sorry! C", "Hello"])
    assert found.commonest()["same_opening"] == ("i'm so sorry", 0.75)
    assert found.summary() == {"same_opening": 0.75, "same_ending": 0.25, "distinct": 1}


def test_a_strength_that_loses_the_fact_is_not_chosen():
    sweep = {2: verdict("ab", good=0.7, fact=0.9), 4: verdict("ab", good=0.8, fact=0.8)}
    assert best_strength(verdict("ab", good=0.4, fact=0.9), sweep, "good") == 2


def test_the_blind_reading_is_of_the_heldout_cases_and_counted_as_the_docs_say():
    rows = list(read_jsonl(data_file("desk/reading_labels.jsonl")))
    assert {row["prompt"] for row in rows} <= {r["prompt"] for r in desk_splits().heldout}
    page = (data_file("desk").parents[1] / "docs" / "results.md").read_text(encoding="utf-8")
    for source in ("ppo", "dpo", "start", "written"):
        own = [row for row in rows if row["source"] == source]
        sense, flawless = (fmean(fmean(row[key]) for row in own) for key in ("sense", "flawless"))
        assert f"| {len(own)} | {sense:.1%} | {flawless:.1%} " in page
