"""Prose that holds only for the course's own data. Lessons wrap it in the class `desk-only`."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = (
    "<style>.jp-Notebook:has(.off-the-desk) .desk-only { display: none; }</style>"
    '<i class="off-the-desk">Prose that holds only for the course\'s own data is hidden.</i>'
)


def off_the_desk(lesson: str, settings: Mapping[str, Any]) -> bool:
    own = {"evaluator": ["data"], "relabel": ["data"], "oaif": ["data", "reward", "reward_model"]}
    own |= dict.fromkeys(("dpo", "grpo", "overopt"), own["oaif"])
    return any(settings.get(name) for name in own.get(lesson, ["data", "reward"]))


def without_desk_prose(markdown: str) -> str:
    return re.sub(r'<(div|span) class="desk-only">.*?</\1>', "", markdown, flags=re.S).strip()
