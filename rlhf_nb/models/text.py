"""Between text and token ids: templates, special tokens and truncation."""

import json
from collections.abc import Sequence
from typing import Any

from rlhf_nb.errors import InputError, nearest
from rlhf_nb.records import turns


def _labelled(user: str, assistant: str, between: str) -> str:
    """A chat template that writes each turn as `Label: text`."""
    labels = json.dumps({"system": "System", "user": user, "assistant": assistant})
    return (
        "{% set labels = " + labels + " %}{% for m in messages %}"
        "{{ ('' if loop.first else "
        + json.dumps(between)
        + ") + labels[m.role] + ': ' + m.content }}"
        "{% endfor %}{% if add_generation_prompt %}"
        "{{ " + json.dumps(f"{between}{assistant}:") + " }}{% endif %}"
    )


# A template is stored as the tokenizer's chat template, so it is saved with every model.
_TEMPLATES = {
    "desk": _labelled("Customer", "Agent", "\n"),
    "dialogue": _labelled("Human", "Assistant", "\n\n"),
    "plain": "{{ messages | map(attribute='content') | join('\\n\\n') }}",
    "evaluator": "{{ messages | map(attribute='content') | join('\\n\\n') }}<|end|>",
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}


class Codec:
    """A tokenizer with its template and length limit.

    `template` is a name from `_TEMPLATES`, a Jinja chat template, or `auto`: the tokenizer's own
    if it has one, else `dialogue`.
    """

    def __init__(self, tokenizer: Any, template: str = "auto", max_length: int = 1024) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        probe = tokenizer("a")["input_ids"]
        self.start = probe[:1] if probe[:1] == [tokenizer.bos_token_id] else []
        self.own_template = template == "auto" and bool(tokenizer.chat_template)
        if template == "auto" and not tokenizer.chat_template:
            template = "dialogue"
        if template in _TEMPLATES:
            tokenizer.chat_template = "{{ bos_token }}" * len(self.start) + _TEMPLATES[template]
        elif "{{" in template:
            tokenizer.chat_template = template
        elif template != "auto":
            close = nearest(template, ["auto", *_TEMPLATES])
            raise InputError(f"Unknown template {template!r}. Did you mean {close!r}?")

    def render(self, prompt: str) -> str:
        """The prompt as the model reads it."""
        return str(
            self.tokenizer.apply_chat_template(
                turns(prompt), tokenize=False, add_generation_prompt=True
            )
        )

    def ids(self, text: str) -> list[int]:
        """The text's tokens, with nothing added."""
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_prompt(self, prompt: str, room: int = 0) -> list[int]:
        """The prompt's ids, shortened from the left until `room` more tokens fit."""
        return self.keep_end(self.ids(self.render(prompt)), self.max_length - room)

    def keep_end(self, ids: list[int], limit: int) -> list[int]:
        """At most `limit` ids: exactly one BOS if the tokenizer uses one, then the end of `ids`."""
        while self.start and ids[:1] == self.start:
            ids = ids[1:]
        if limit <= len(self.start):
            raise InputError(
                f"max_length={self.max_length} leaves no room for a prompt. "
                "Raise it, or lower max_new_tokens."
            )
        return self.start + ids[len(self.start) - limit :] or [self.tokenizer.eos_token_id]

    def encode_reply(self, prompt: str, reply: str) -> list[int]:
        """The ids that continue the prompt with the reply, without an end token."""
        tail = self.render(prompt)[-32:]
        if reply and not reply[0].isspace() and not (tail[-1:].isspace() or tail.endswith(">")):
            reply = " " + reply
        before, joined = self.ids(tail), self.ids(tail + reply)
        # A token may span the boundary. The prompt's ids must not depend on the reply, so the
        # reply is then encoded alone.
        return joined[len(before) :] if joined[: len(before)] == before else self.ids(reply)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's text, for display."""
        return [self.tokenizer.decode([token]) for token in ids]

    def truncation(self, prompts: Sequence[str], room: int = 0) -> dict[str, int]:
        """What `encode_prompt` removes from these prompts."""
        excess = [len(self.ids(self.render(p))) + room - self.max_length for p in prompts]
        return {
            "prompts": len(prompts),
            "prompts_shortened": sum(n > 0 for n in excess),
            "tokens_removed": sum(n for n in excess if n > 0),
        }
