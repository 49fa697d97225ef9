"""Which of the data's columns play which role."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlhf_nb.records._splits import Row
from rlhf_nb.records._text import fold

# Our name for each role, then other names that data gives it, best first.
_NAMES = {
    "messages": "conversations conversation",
    "prompt": "rewrite_prompt instruction query question inputs message problem user human "
    "input text sentence",
    "reply": "response output targets target completion answer assistant solution",
    "chosen": "chosen_response response_chosen preferred warm",
    "rejected": "rejected_response response_rejected dispreferred curt",
    "response_1": "response1 output_1 response_a conversation_a",
    "response_2": "response2 output_2 response_b conversation_b",
    "label": "winner preference",
    "original_text": "original",
    "rewritten_text": "rewritten rewrite",
    "choices": "",
    "gold": "",
    "context": "",
    "input": "",
    "system": "system_prompt",
    "history": "",
}
ALIASES = {role: [role, *names.split()] for role, names in _NAMES.items()}
OPTIONAL = {"context", "input", "system", "system_prompt", "history"}  # a row may lack these
AS_MESSAGES = "rlhf_nb_as_messages"  # marks a row whose prompt came as messages, for rewards
_THUMBS = (
    "label thumbs thumb thumbs_up feedback vote liked desirable kto_tag verdict rating".split()
)
_UP = "true t 1 +1 yes y up thumbs_up thumbsup good desirable like liked positive accepted 👍"
_DOWN = "false f 0 _1 no n down thumbs_down thumbsdown bad undesirable dislike disliked negative"
THUMBS = dict.fromkeys(_UP.split(), True) | dict.fromkeys([*_DOWN.split(), "rejected", "👎"], False)
NEEDS = {
    "prompts": ("prompt",),
    "replies": ("prompt", "reply"),
    "pairs": ("prompt", "chosen", "rejected"),
    "rewrites": ("original_text", "rewritten_text", "prompt"),
}


@dataclass(frozen=True)
class Shape:
    name: str
    serves: tuple[str, ...]  # the needs that it can meet
    columns: dict[str, str]  # role -> the data's column


def thumb(value: object) -> bool | None:
    """Up or down, however it is spelt; None for anything else."""
    return THUMBS.get(fold(str(value)).removesuffix(".0"))


def _thumbs_column(sample: Sequence[Row], columns: Mapping[str, str]) -> str | None:
    """The column that says whether each reply was any good, if there is one."""
    taken = {fold(name) for role, name in columns.items() if role != "label"}
    names = {fold(name): name for row in sample for name in row}
    for name in [columns.get("label"), *map(names.get, _THUMBS)]:
        if name and fold(name) not in taken:
            values = [row[name] for row in sample if row.get(name) not in (None, "")]
            unpaired = name == "label" and fold(columns.get("reply", "")) == "completion"
            certain = unpaired or fold(name).startswith(("thumb", "kto"))
            if values and (certain or all(thumb(value) is not None for value in values)):
                return name
    return None


def find_roles(sample: Sequence[Row], mapping: Mapping[str, str]) -> dict[str, str]:
    """Role -> column, among those that most of the sample has, so one bad row cannot mislead."""
    spelling = {fold(name): name for row in sample for name in row}
    seen = Counter(fold(name) for row in sample for name in row)
    found = dict(mapping)
    for role, names in ALIASES.items():
        free = [n for n in names if n not in map(fold, found.values())]
        if role not in found and (usual := [n for n in free if 2 * seen[n] >= len(sample)]):
            found[role] = spelling[usual[0]]
    return found


def recognise(sample: Sequence[Row], mapping: Mapping[str, str]) -> Shape | None:
    """The richest shape that the columns make and that uses every column in `mapping`."""
    found = find_roles(sample, mapping)
    voted = any(fold(name) == "annotator1" for row in sample for name in row)
    # These add to a prompt and may be absent from any row. Beside a finished `prompt`,
    # `context` and `input` are only extra columns.
    asked = fold(found.get("prompt", "")) if "prompt" not in mapping else ""
    extras = {"system": True, "history": asked == "instruction", "input": asked == "instruction"}
    extras["context"] = asked in ("instruction", "question", "query")
    prompt = ["prompt", *(role for role, wanted in extras.items() if wanted or role in mapping)]
    found = {role: role for role in extras if role not in map(fold, found.values())} | found
    dialogue = ["messages", "system"]
    pairs, replies = ("pairs", "replies", "prompts"), ("replies", "prompts")
    sides, candidates = ["chosen", "rejected"], ["response_1", "response_2"]
    shapes = [
        ("rewrites", ("rewrites", "prompts"), ["original_text", "rewritten_text", "prompt"]),
        ("preference pairs", pairs, [*prompt, *sides]),
        ("preference pairs", pairs, [*dialogue, *sides]),
        ("preference pairs, prompt inside both sides", pairs, [*sides, "system"]),
        ("two replies and a verdict", pairs, [*prompt, *candidates, "label"]),
        ("two dialogues and a verdict", pairs, [*candidates, "label", "system"]),
        ("two replies and votes", pairs if voted else (), [*prompt, *candidates]),
        ("multiple choice", replies, [*prompt, "choices", "gold"]),
        ("prompts and replies", replies, [*prompt, "reply"]),
        ("chat messages", replies, dialogue),
        ("labelled sentences", replies if asked == "sentence" else (), ["prompt", "label"]),
        ("prompts", ("prompts",), prompt),
    ]
    for name, serves, roles in shapes:
        if serves and {*mapping} <= {*roles, "label"} and {*roles} - {*extras} <= {*found}:
            used = [role for role in (*roles, "label") if role in found]
            columns = {role: found[role] for role in used}
            if name in ("prompts and replies", "chat messages"):
                verdict = _thumbs_column(sample, columns)
                columns |= {"thumbs": verdict} if verdict else {}
            return Shape(name, serves, columns)
    return None
