"""A prompt is always one string: plain text, or a dialogue in the HH transcript form."""

import re
from collections.abc import Mapping, Sequence

from rlhf_nb.errors import InputError

OPEN_TURN = "\n\nAssistant:"

_SPEAKERS = {"system": "System", "user": "Human", "assistant": "Assistant"}
_ROLES = {speaker: role for role, speaker in _SPEAKERS.items()}
_MARKER = re.compile(r"\n\n(System|Human|Assistant): ?")
# A marker inside a message gains one backslash, so text can never pose as another speaker.
_ESCAPE = re.compile(r"\n\n(?=\\*(?:System|Human|Assistant):)")
_UNESCAPE = re.compile(r"\n\n\\(?=\\*(?:System|Human|Assistant):)")


def turns(prompt: str) -> list[dict[str, str]]:
    """The role/content messages of any prompt, without the open assistant turn that ends it."""
    if not _is_transcript(prompt):
        return [{"role": "user", "content": prompt}]
    _, *parts = _MARKER.split(prompt.removesuffix(OPEN_TURN))
    return [
        {"role": _ROLES[speaker], "content": _UNESCAPE.sub("\n\n", content)}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def transcript(messages: Sequence[Mapping[str, str]]) -> str:
    """The prompt for these messages, such that `turns(transcript(messages)) == messages`."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        text = messages[0]["content"]
        if not _is_transcript(text):
            return text
    return spoken(messages) + OPEN_TURN


def spoken(messages: Sequence[Mapping[str, str]]) -> str:
    """The messages one after another, each behind its speaker's marker."""
    text = ""
    for message in messages:
        if message["role"] not in _SPEAKERS:
            raise InputError(f"A role must be system, user or assistant, not {message['role']!r}.")
        content = _ESCAPE.sub(lambda _: "\n\n\\", message["content"])
        text += f"\n\n{_SPEAKERS[message['role']]}: {content}"
    return text


def _is_transcript(text: str) -> bool:
    return text.endswith(OPEN_TURN) and _MARKER.match(text) is not None
