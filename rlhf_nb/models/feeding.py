"""How a reward model is fed a prompt and its replies."""

import re
from collections.abc import Sequence
from os.path import commonprefix

from rlhf_nb.errors import InputError
from rlhf_nb.models.text import Codec

JOINED = "{prompt} {reply}"


class Feeder:
    """`template` is `chat`, `pair`, or a text of `{prompt}`, `{reply}` and `{eos}`."""

    def __init__(self, codec: Codec, template: str) -> None:
        if template not in ("chat", "pair") and "{reply}" not in template:
            raise InputError(
                f"reward_template must be chat, pair or hold {{reply}}, unlike {template!r}."
            )
        self.codec, self.template = codec, template
        # The special tokens that the tokenizer puts before, between and after its texts.
        texts, special = ["a", "b"] if template == "pair" else ["a"], template != "chat"
        found = codec.tokenizer(*texts, add_special_tokens=special)
        ids, owners = found["input_ids"], found.sequence_ids()
        own = [i for i, owner in enumerate(owners) if owner is not None]
        self.front, self.back = ids[: own[0]], ids[own[-1] + 1 :]
        self.middle = [ids[i] for i in range(own[0], own[-1]) if owners[i] is None]
        self.has_segments = bool(self.middle) and any(found.get("token_type_ids", ()))

    def __str__(self) -> str:
        ways = {"chat": "through its chat template", "pair": "as a pair of texts"}
        return ways.get(self.template, f"as the text {self.template!r}")

    def encode(self, prompt: str, replies: Sequence[str]) -> tuple[list[list[int]], bool]:
        """The ids for each reply to one prompt, and whether anything was cut.

        The prompt's start goes first, by the same amount for every reply, down to a quarter of
        `max_length`. Only then do the replies lose their ends.
        """
        codec = self.codec
        bodies = [self._body(prompt, reply) for reply in replies]
        room = codec.max_length - len(self.front) - len(self.back)
        excess = max(map(len, bodies)) - room
        if excess > 0:
            before = self._body(prompt, None)
            in_prompt = len(commonprefix([before, *bodies]))
            cut = max(0, min(excess, in_prompt - codec.max_length // 4))
            bos = len(codec.start) if self.template == "chat" else 0
            bodies = [(ids[:bos] + ids[bos + cut :])[:room] for ids in bodies]
        whole = [self.front + ids + self.back or [codec.tokenizer.eos_token_id] for ids in bodies]
        return whole, excess > 0

    def _body(self, prompt: str, reply: str | None) -> list[int]:
        """All but the outer special tokens or, with no reply, the part before it."""
        codec = self.codec
        if self.template == "chat":
            return codec.ids(codec.chat(prompt, reply))
        if self.template == "pair":
            first = codec.ids(codec.inert(prompt))
            return first if reply is None else first + self.middle + codec.ids(codec.inert(reply))
        slots = {"prompt": codec.inert(prompt), "eos": codec.tokenizer.eos_token or ""}
        before, after = (
            re.sub(r"\{(prompt|eos)\}", lambda m: slots[m[1]], part)
            for part in self.template.split("{reply}", 1)
        )
        return codec.ids(before if reply is None else before + codec.inert(reply) + after)

    def segments(self, ids: list[int]) -> list[int]:
        """0 for the prompt and the separator after it, and 1 for the reply."""
        first = ids.index(self.middle[-1], len(self.front)) + 1
        return [0] * first + [1] * (len(ids) - first)
