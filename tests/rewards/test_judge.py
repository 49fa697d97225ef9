import pytest

from rlhf_nb import InputError, notices
from rlhf_nb.rewards import Judge
from rlhf_nb.rewards.chat import read_choice
from tests.rewards.endpoint import KEY, endpoint  # noqa: F401

# ruff: noqa: F811
PROMPTS, REPLIES = ["Hi"] * 4, ["a", "bb", "ccc", "dddd"]


def test_it_compares_in_both_orders_within_its_limit_and_asks_nothing_twice(endpoint, tmp_path):
    wins = Judge.read(endpoint.file(concurrency=2))(PROMPTS, REPLIES)
    assert wins.tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert endpoint.keys == [f"Bearer {KEY}"] * 12 and endpoint.busiest <= 2
    [report] = notices.rewards.values()
    assert [report[k] for k in ("first_position_wins", "orders_agree", "longer_reply_wins")] == [
        0.5,
        1,
        1,
    ]
    assert Judge.read(endpoint.file())(PROMPTS, REPLIES).equal(wins) and len(endpoint.keys) == 12
    Judge.read(endpoint.file(rubric="Be brief."))(PROMPTS[:2], REPLIES[:2])
    assert len(endpoint.keys) == 14
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_a_judge_that_goes_by_position_prefers_nothing_and_is_reported(endpoint):
    endpoint.answer = "A"
    assert set(Judge.read(endpoint.file())(["Hi"] * 7, [*"abcdefg"]).tolist()) == {0.5}
    assert "first reply 100% of the time" in "".join(notices.warnings.values())


def test_it_grades_and_an_unreadable_grade_favours_no_reply(endpoint):
    endpoint.script = ["Hmm, 2 or 3.", None]
    grades = Judge.read(endpoint.file(mode="score", concurrency=1))(PROMPTS, REPLIES)
    assert grades.tolist() == [4, 3, 4, 5]
    [report] = notices.rewards.values()
    assert report == {"questions": 4, "unreadable": 1, "correlation_with_length": pytest.approx(1)}


@pytest.mark.parametrize("fault", [429, 503, "hang", "Bananas.", b"<html>", b"{}"])
def test_a_passing_fault_is_retried(endpoint, fault):
    endpoint.script = [fault]
    judge = Judge.read(endpoint.file(timeout=0.5, concurrency=1))
    assert judge.prefers(["Hi"], ["long"], ["a"]).tolist() == [1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(401, "Authentication"), (500, "500"), ("hang", "Timeout"), ("I cannot help.", "refused")],
)
def test_a_lasting_fault_is_named_without_the_key_and_never_cached(
    endpoint, tmp_path, fault, cause
):
    endpoint.answer = fault
    with pytest.raises(InputError, match=f"judge-1.*{cause}") as error:
        Judge.read(endpoint.file(timeout=0.2 if fault == "hang" else 60, retries=0))(
            PROMPTS, REPLIES
        )
    assert KEY not in str(error.value) and not list(tmp_path.glob("kept/*"))


def test_a_key_in_the_file_is_refused_and_not_repeated(endpoint):
    for name in ("api_key", "key_variable"):
        with pytest.raises(InputError, match=name) as error:
            Judge.read(endpoint.file(**{name: KEY}))
        assert KEY not in str(error.value)


@pytest.mark.parametrize(
    ("text", "options", "choice"),
    [
        ("**B**", "AB", "B"),
        ("<think>A or B?</think>\nReply a.", "AB", "A"),
        ("A is vague.\nFinal answer: B", "AB", "B"),
        ("A reply like this is poor.", "AB", None),
        ("A or B", "AB", None),
        ("Score: 4/5", "12345", "4"),
        *((text, "12345", None) for text in ("10", "-1", "3.5", "4/10", "")),
    ],
)
def test_only_a_clear_answer_is_read(text, options, choice):
    assert read_choice(text, options) == choice


def test_a_local_model_judges_through_the_same_interface(tmp_path):
    file = tmp_path / "local.toml"
    file.write_text('model = "tiny:llama"\ncache = "kept"', encoding="utf-8")
    one, other = Judge.read(file).prefers(["Hi"] * 2, ["Sorry!", "No."], ["No.", "Sorry!"])
    assert one + other == pytest.approx(1) and one != 0.5
    assert len(list(tmp_path.glob("kept/*"))) == 2
