import pytest

from rlhf_nb.errors import InputError
from rlhf_nb.models import Sample, Samples
from rlhf_nb.rewards import AnswerCheck
from rlhf_nb.tasks.sums import orders


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (30, ["$24 + $6 = $30", "30.", "30.00", "1,2,30"], ["300", "30 or 31", "30.5", "-30", ""]),
        (6, ["30-6", "(2)-6", "x = 6"], ["= -6", "-$6", "0.6", ".6", "1/6", "6/0"]),
        (-6.0, ["It is -6", "−6", "-$6", "$-6"], ["6"]),
        ("1,200", ["1200", "$1,200.00"], ["200", "1,2000"]),
        (" 0.5 ", ["1/2", ".5"], ["5"]),
        (1e-7, ["0.0000001"], ["0"]),
        ("25%", ["It is 25%."], ["0.25"]),
        ("She has 3 + 4 = 7.\n#### 72", ["So 72."], ["7"]),
        ("Paris", ["paris", " Paris. "], ["Not Paris", "Paris, Texas"]),
        ("Route 66", ["route  66"], ["66"]),
        (["NYC", "New York"], ["nyc", "New York"], ["York"]),
        (0, ["0"], ["none"]),
    ],
)
def test_what_counts_as_the_answer(answer, right, wrong):
    replies = right + wrong
    scores = AnswerCheck()(["?"] * len(replies), replies, [{"Answer": answer}] * len(replies))
    assert dict(zip(replies, scores.tolist(), strict=True)) == {r: r in right for r in replies}


def test_exact_takes_a_number_as_text_and_a_column_can_be_named():
    check, rows = AnswerCheck("exact", "code"), [{"code": "007", "answer": "7"}] * 2
    assert check(["?"] * 2, ["007", "7"], rows).tolist() == [1, 0]


def test_a_reply_that_was_cut_off_earns_nothing():
    row = {"prompt": "?", "answer": 3}
    samples = Samples([Sample(row, "3", [0], [0], finished) for finished in (True, False)])
    assert AnswerCheck().of(samples).tolist() == [1, 0]


@pytest.mark.parametrize("row", [{}, {"answer": None}, {"answer": " "}, {"answer": float("nan")}])
def test_a_row_with_no_answer_is_refused_by_its_prompt(row):
    with pytest.raises(InputError, match="'Why\\?' has no answer"):
        AnswerCheck().answers({"prompt": "Why?"} | row)


def test_an_answer_that_should_be_a_number_is_refused_if_it_is_none():
    with pytest.raises(InputError, match="'3,5', which is no number"):
        AnswerCheck("number").answers({"prompt": "?", "answer": "3,5"})


def test_no_pair_of_prices_is_in_two_splits_and_every_total_is_right():
    splits = {}
    for row in orders():
        prices = sorted(int(word.strip("$.")) for word in row["prompt"].split() if "$" in word)
        assert sum(prices) == row["answer"]
        assert splits.setdefault(tuple(prices), row["split"]) == row["split"]
    assert [*splits.values()].count("heldout") == 100
