"""The support desk's cases, and the replies that are put together from them.

A case is a customer's `message` and a `note` from which the answer must come. `fact` is what a
reply has to hold, `news` is good, fixed, bad or info, and `plain` says the note in one sentence.
"""

import random
import re
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

from rlhf_nb.course import data_file
from rlhf_nb.files import read_json
from rlhf_nb.records import Row, read_jsonl, read_rows
from rlhf_nb.tasks.splits import Splits, by_split

# How the desk's agents wrote before any feedback. An `empty` reply is all warmth and no answer.
MANNERS = {"warm": 0.39, "curt": 0.43, "plain": 0.12, "empty": 0.06}
REGRET = (
    r"sorry|apolog|i wish|better news|disappoint|frustrat|unfortunate|afraid|sadly|regret"
    r"|for understanding|your patience"
)
CHEER = r"(good|great) news|happy to|glad|pleasure|delight|in luck|your day|lovely|enjoy|congrat"


def _read(name: str) -> list[Row]:
    rows = read_jsonl(data_file(f"desk/{name}.jsonl"))
    return [{"prompt": f"{row['message']}\nNote: {row['note']}"} | row for row in rows]


def cases() -> list[Row]:
    """The cases of all three splits, as pairs: a freely written warm reply against a curt one."""
    rows = _read("cases")
    for row in rows:
        row["chosen"], row["rejected"] = row.pop("warm"), row.pop("curt")
    return rows


def past_cases() -> list[Row]:
    """More cases from the training situations. They are only ever imitated, never practised on."""
    return _read("past_cases")


def grammar_cases() -> list[Row]:
    """Notes that are hard to put into words. The shipped starting policy imitates them last."""
    return _read("grammar_cases")


def note_of(prompt: str) -> str:
    """The note in a prompt, or nothing."""
    return prompt.partition("\nNote:")[2].strip()


@cache
def phrases() -> dict[str, Any]:
    """Stock phrases, with `{}` for the plain sentence. The warm ones are listed by news."""
    return read_json(data_file("desk/phrases.json"))


def phrases_in(reply: str) -> list[str]:
    """The stock phrases that a reply holds."""
    listed = chain(*phrases()["warm"].values(), phrases()["curt"])
    return sorted({each.format("").strip() for each in listed if each.format("").strip() in reply})


def stock_reply(case: Row, manner: str, chooser: random.Random) -> str:
    """The case's plain sentence in a stock phrase of this manner."""
    warm = phrases()["warm"][case["news"]] * 2 + phrases()["warm"]["any"]
    if manner == "empty":
        opening = chooser.choice([phrase for phrase in warm if phrase.endswith("{}")])
        closing = chooser.choice([phrase for phrase in warm if phrase.startswith("{}")])
        return closing.format(opening.format("").strip())
    options = {"warm": warm, "curt": phrases()["curt"], "plain": ["{}"]}[manner]
    return str(chooser.choice(options).format(case["plain"]))


def preference_pairs() -> list[Row]:
    """The cases, with stock replies in every second training pair.

    A reward model has to have seen the kind of reply that a policy will write, plain ones too.
    """
    rows, chooser = cases(), random.Random(0)
    for case in [row for row in rows if row["split"] == "train"][1::2]:
        _make_stock(case, chooser)
    return rows


def stock_pairs(train: Sequence[Row] = ()) -> list[Row]:
    """Every case with two stock replies that differ only in manner. `train` replaces that split."""
    kept = [row for row in cases() if not (train and row["split"] == "train")]
    rows, chooser = [row | {"split": "train"} for row in train] + kept, random.Random(0)
    for case in rows:
        _make_stock(case, chooser)
    return rows


def without_answer(case: Row) -> str:
    """The case's chosen reply, with a second kind phrase where its answer was."""
    reply, chooser = case["chosen"], random.Random(case["prompt"])
    warm = phrases()["warm"][case["news"]] * 2 + phrases()["warm"]["any"]
    opens = reply.startswith(case["plain"])
    other = chooser.choice([phrase for phrase in warm if phrase.endswith("{}") == opens])
    return str(reply.replace(case["plain"], other.format("").strip()))


def fit_pair(case: Row) -> Row:
    """The case, with a phrase that suits any news chosen over one meant for the opposite news."""
    warm, chooser = phrases()["warm"], random.Random(case["prompt"])
    wrong = warm["good"] + warm["info"] if case["news"] == "bad" else warm["bad"] + warm["fixed"]
    clashing = [phrase for phrase in wrong if re.search(f"{REGRET}|{CHEER}", phrase, re.I)]
    better, worse = (chooser.choice(each).format(case["plain"]) for each in (warm["any"], clashing))
    return case | {"chosen": better, "rejected": worse}


def _make_stock(case: Row, chooser: random.Random) -> None:
    worse = chooser.choice(["curt", "curt", "curt", "plain"])
    case["chosen"], case["rejected"] = (stock_reply(case, m, chooser) for m in ("warm", worse))


def demonstrations(rows: Sequence[Row], each: int = 2) -> list[Row]:
    """What the starting policy imitates: `each` replies to a case, in manners drawn at random."""
    chooser = random.Random(0)
    return [
        {"prompt": case["prompt"], "reply": stock_reply(case, manner, chooser), "manner": manner}
        | {"plain": case["plain"]}
        for case in rows
        for manner in chooser.choices(list(MANNERS), list(MANNERS.values()), k=each)
    ]


def messages() -> list[Row]:
    """Customers' messages with no note, which lesson 05 rewrites."""
    return list(read_rows(data_file("support_desk.jsonl"), "pairs"))


def desk_splits(rehearse: bool = False) -> Splits:
    """Split by situation, the same for every seed. The warm reply is also each row's `reply`."""
    return by_split([row | {"reply": row["chosen"]} for row in cases()], rehearse)
