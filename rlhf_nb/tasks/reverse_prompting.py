"""Reverse prompting: a text, its rewrite, and the instruction that led from one to the other."""

import random
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.recipes.scoring import named_reward
from rlhf_nb.recipes.starting_policy import written_replies
from rlhf_nb.recipes.verdict import Verdict
from rlhf_nb.records import Row, read_rows, transcript
from rlhf_nb.rewards import Embedder, Reward, instruction_similarity
from rlhf_nb.runs.run import Run
from rlhf_nb.tasks.splits import Splits, desk_splits, load_splits

RULES: dict[str, Callable[[str], str]] = {
    "Write it in capital letters.": str.upper,
    "Reverse the order of the words.": lambda text: " ".join(reversed(text.split())),
    "Say the whole thing twice.": lambda text: f"{text} {text}",
    "Keep only the first three words.": lambda text: " ".join(text.split()[:3]),
    "Add a polite greeting.": lambda text: f"Good morning. {text}",
    "Join it up with hyphens.": lambda text: "-".join(text.split()),
    "Drop all the vowels.": lambda text: re.sub("[aeiouAEIOU]", "", text),
    "End with a thank-you.": lambda text: f"{text} Thanks!",
}


def _rewrite(rows: Sequence[Row], each: int) -> list[Row]:
    """Apply `each` of the rules to every message, taking the rules in turn."""
    rules = list(RULES.items())
    return [
        {
            "original_text": row["prompt"],
            "rewritten_text": rule(row["prompt"]),
            "prompt": instruction,
        }
        for i, row in enumerate(rows)
        for instruction, rule in (rules[(i * each + j) % len(rules)] for j in range(each))
    ]


def as_question(row: Row, style: str) -> Row:
    """The row with the question as its `prompt`, and the true instruction as its `reply`."""
    original, rewritten = row["original_text"].strip(), row["rewritten_text"].strip()
    prompt = f"Original: {original}\nRewrite: {rewritten}\nInstruction:"
    if style == "chat":
        task = "You will see a text and its rewrite. Work out the instruction that was followed."
        texts = f"Original:\n'''{original}'''\n\nRewrite:\n'''{rewritten}'''\n\n"
        texts += "What was the instruction?"
        prompt = transcript([{"role": "user", "content": task}, {"role": "user", "content": texts}])
    return row | {"prompt": prompt, "reply": row["prompt"]}


def rewrite_splits(s: Any) -> Splits:
    """Rewrites of the desk's messages, or the user's. With a `reward`, any prompts will do."""
    if s.data and s.reward and not _has_rewrites(s):
        return load_splits(s, "prompts")
    desk = desk_splits()
    own = Splits(_rewrite(desk.train, 3), _rewrite(desk.validation, 2), _rewrite(desk.heldout, 2))
    found = load_splits(s, "rewrites", own, key="original_text")
    parts = (found.train, found.validation, found.heldout)
    train, validation, heldout = (
        [as_question(row, s.prompt_style) for row in part] for part in parts
    )
    return Splits(train, validation, heldout, found.counts)


def _has_rewrites(s: Any) -> bool:
    try:
        read_rows(s.data, "rewrites", split=s.split, columns=s.columns)
    except InputError:
        return False
    return True


def demonstrations(s: Any, rows: Sequence[Row]) -> list[Row]:
    """The warm start's rows. Some of the course's own may be vague, as a hurried writer's are."""
    share, shuffler = 0 if s.data else s.vague_share, random.Random(0)
    return [
        row | {"reply": "Change."} if shuffler.random() < share else row
        for row in written_replies(rows)
    ]


def prompt_format(s: Any) -> tuple[str, str]:
    """The template, and what the assistant's turn opens with."""
    template = "auto" if s.data and s.reward and not _has_rewrites(s) else "plain"
    return template, "Instruction:\n" if s.prompt_style == "chat" else ""


def annotator_for(run: Run, rows: Sequence[Row]) -> Reward:
    s = run.settings
    if s.reward:
        return named_reward(run, s.reward)
    references = [row["reply"] for row in rows] if s.annotator == "closest_n" else []
    return instruction_similarity(Embedder(s.embedder), references=references, n=s.closest_n)


def by_instruction(
    before: Verdict, after: Verdict, measure: str
) -> dict[str, tuple[Tensor, Tensor, list[str]]]:
    """Scores before and after, with their prompts: for all rows, then for each of the rules."""
    rows = before.samples.rows
    groups = {rule: [i for i, row in enumerate(rows) if row.get("reply") == rule] for rule in RULES}
    return {
        name: (before.scores[measure][at], after.scores[measure][at], before.samples[at].prompts)
        for name, at in {"All": list(range(len(rows))), **groups}.items()
        if at
    }
