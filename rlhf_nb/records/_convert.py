"""How one raw row of a known shape becomes a canonical one."""

import os
import re
from collections.abc import Mapping
from typing import Any

from rlhf_nb.records._cells import as_messages, parsed
from rlhf_nb.records._dialogue import OPEN_TURN, spoken, transcript, turns
from rlhf_nb.records._shapes import AS_MESSAGES, NEEDS, Shape, thumb
from rlhf_nb.records._splits import Row
from rlhf_nb.records._text import fold

Messages = list[dict[str, str]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant")
_TOOLS = ("tool", "function", "function_call", "observation", "ipython")
_VERDICTS = {"1": 1, "a": 1, "model_a": 1, "2": 2, "b": 2, "model_b": 2}


class BadRow(Exception):
    """The row is wrong. The reader adds the file and the line."""


class LeftOut(Exception):
    """The row is well formed but of no use. The argument is the reason it is counted under."""


def convert(raw: Row, shape: Shape, for_rewards: bool = False) -> Row:
    """The canonical fields, then the columns that were not used up in making them.

    A reward function knows the data by its own names, so `for_rewards` keeps those too.
    """
    fields = _Fields(raw, shape.columns)
    # An answer key may be a number or a list. It is then a column, and no reply to imitate.
    key = fold(shape.columns.get("reply", "")) in ("answer", "solution", "target", "targets")
    key = key and for_rewards and not isinstance(fields.get("reply"), str)
    label = fields.get("label") or fields.folded.get("label")
    if re.fullmatch(r"tie( \(.*\))?|both_?bad", str(label).strip().lower()):
        raise LeftOut("tie")
    if fields.get("thumbs") not in (None, "") and not (up := thumb(fields.get("thumbs"))):
        if up is None:
            raise fields.bad("thumbs", "a verdict such as true or false (or have another name)")
        raise LeftOut("completion labelled undesirable")
    row = fields.canonical("prompts" if key else shape.name)
    if not row["prompt"].strip():
        raise LeftOut("empty prompt")
    kept = ("label", "thumbs", "choices", "gold")
    used = {fold(name) for role, name in shape.columns.items() if role not in kept}
    for name, value in raw.items():
        if fold(name) not in used:
            put_aside(row, name, value)
        elif for_rewards:
            row.setdefault(name, value)
    if for_rewards and ("messages" in shape.columns or isinstance(fields.get("prompt"), list)):
        row[AS_MESSAGES] = True
    return row


def put_aside(row: Row, name: str, value: Any) -> None:
    """Add one of the input's columns, as `source_<name>` if its name is taken."""
    while name in row:
        name = f"source_{name}"
    row[name] = value


class _Fields:
    """One raw row, looked up by role."""

    def __init__(self, raw: Row, columns: Mapping[str, str]) -> None:
        self.raw, self.columns = raw, columns
        self.folded = {fold(name): value for name, value in raw.items()}

    def get(self, role: str) -> Any:
        if role not in self.columns:
            return None
        name = self.columns[role]
        return as_messages(self.raw.get(name, self.folded.get(fold(name))))

    def bad(self, role: str, expected: str) -> BadRow:
        value = self.get(role)
        fault = "is missing" if value is None else f"must be {expected}, not {value!r:.60}"
        return BadRow(f"the field {self.columns[role]!r} {fault}.")

    def text(self, role: str, *, optional: bool = False) -> str:
        value = self.get(role)
        if optional and (value is None or value != value):  # pandas writes an empty cell as NaN
            return ""
        if not isinstance(value, str):
            raise self.bad(role, "text")
        return value

    def code(self, role: str) -> str:
        """A label or an index, alike whether it was saved as 1, 1.0 or " 1"."""
        return str(self.get(role)).strip().lower().removesuffix(".0")

    def listed(self, role: str) -> list[Any]:
        value = self.get(role)
        value = parsed(value) if isinstance(value, str) else value  # a table's cell is text
        if not isinstance(value, list):
            raise self.bad(role, "a list")
        return value

    def messages(self, role: str) -> Messages:
        """The field as messages. Plain text is one assistant message."""
        value = self.listed(role) if role == "messages" else self.get(role)
        if not isinstance(value, dict | list):
            return [{"role": "assistant", "content": self.text(role)}]
        messages = []
        for number, item in enumerate([value] if isinstance(value, dict) else value, 1):
            item = {fold(k): v for k, v in item.items()} if isinstance(item, dict) else {}
            speaker = str(item.get("role") or item.get("from")).strip().lower()
            content = item.get("content", item.get("value"))
            if speaker in _TOOLS or item.get("tool_calls") or item.get("function_call"):
                raise LeftOut("tool call")
            if isinstance(content, list) and all(isinstance(part, dict) for part in content):
                if not all(isinstance(part.get("text"), str) for part in content):
                    raise LeftOut("image or audio")
                content = "".join(part["text"] for part in content)
            if speaker not in _ROLES or not isinstance(content, str):
                raise BadRow(
                    f"message {number} of the field {self.columns[role]!r} needs the role system, "
                    f"user or assistant and text content, but has {speaker!r} and {content!r:.40}."
                )
            messages.append({"role": _ROLES[speaker], "content": content})
        return messages

    def with_system(self, messages: Messages) -> Messages:
        system = self.text("system", optional=True)
        if not system or (messages and messages[0]["role"] == "system"):
            return messages
        return [{"role": "system", "content": system}, *messages]

    def prompt(self) -> str:
        role = "messages" if "messages" in self.columns else "prompt"
        if role == "messages" or isinstance(self.get(role), list):
            messages = self.messages(role)
            return transcript(self.with_system(messages)) if messages else ""
        before, after = self.text("context", optional=True), self.text("input", optional=True)
        text = "\n\n".join(part for part in (before, self.text("prompt"), after) if part)
        earlier = []
        for pair in self.listed("history") if self.get("history") else []:
            if not isinstance(pair, list) or [type(said) for said in pair] != [str, str]:
                raise self.bad("history", "a list of [question, answer] pairs")
            earlier += [{"role": "user", "content": pair[0]}]
            earlier += [{"role": "assistant", "content": pair[1]}]
        earlier = self.with_system(earlier)
        return transcript(earlier + turns(text)) if earlier and text.strip() else text

    def canonical(self, shape: str) -> Row:
        if shape == "rewrites":
            return {role: self.text(role) for role in NEEDS["rewrites"]}
        if "chosen" in self.columns:
            return self.pair("chosen", "rejected")
        if "response_1" in self.columns:
            sides = ["response_1", "response_2"]
            winner = self.votes() if shape == "two replies and votes" else self.verdict()
            return self.pair(*(sides if winner == 1 else sides[::-1]))
        if shape == "chat messages":
            messages = self.messages("messages")
            answered = bool(messages) and messages[-1]["role"] == "assistant"
            reply = {"reply": messages.pop()["content"]} if answered else {}
            return {"prompt": transcript(self.with_system(messages)) if messages else ""} | reply
        made = {"prompt": self.prompt()}
        if shape == "multiple choice":
            choices = {str(index): str(text) for index, text in enumerate(self.listed("choices"))}
            if (gold := self.code("gold")) not in choices:
                raise self.bad("gold", "a position among the choices, from 0")
            made["reply"] = choices[gold]
        elif shape == "labelled sentences":
            if (label := self.code("label")) not in ("0", "1"):
                raise self.bad("label", "0 or 1 (or be mapped: columns={'reply': 'label'})")
            made["reply"] = "positive" if label == "1" else "negative"
        elif shape == "prompts and replies":
            made["reply"] = self.answer("reply", self.messages("reply"))
        return made

    def verdict(self) -> int:
        # 0 is refused: it means a tie in some data and the first reply in other data.
        verdict = self.code("label")
        if verdict not in _VERDICTS:
            raise self.bad("label", "1, 2, A, B or tie")
        return _VERDICTS[verdict]

    def votes(self) -> int:
        """PandaLM: each annotator gives 1, 2 or 0 for a tie, and the majority decides."""
        votes = [str(v) for k, v in self.folded.items() if re.fullmatch(r"annotator\d+", k)]
        if not votes or not {*votes} <= {"0", "1", "2"}:
            raise BadRow(f"the fields annotator1, annotator2, ... must be 0, 1 or 2, not {votes}.")
        winners = [side for side in (1, 2) if 2 * votes.count(str(side)) > len(votes)]
        if not winners:
            raise LeftOut("tie")
        if any(isinstance(self.get(role), bool) for role in ("response_1", "response_2")):
            raise LeftOut("reply is not text")  # a fault of the published file
        return winners[0]

    def answer(self, role: str, messages: Messages) -> str:
        if not messages or messages[0]["role"] != "assistant":
            raise self.bad(role, "text or an assistant's message")
        return messages[0]["content"] + spoken(messages[1:])

    def repeats_prompt(self, dialogue: str) -> bool:
        """Whether the dialogue holds the row's prompt, or the prompt its question."""
        prompt = self.prompt()
        asked = [m["content"] for m in turns(dialogue + OPEN_TURN) if m["role"] == "user"]
        ours, theirs = ("".join(text.split()) for text in (prompt, dialogue))
        return ours in theirs or any(
            text.strip() and text.strip() in prompt and len(text) > 20 for text in asked
        )

    def pair(self, better: str, worse: str) -> Row:
        explicit = "prompt" in self.columns or "messages" in self.columns
        a, b = self.messages(better), self.messages(worse)
        if isinstance(self.get(better), str) and isinstance(self.get(worse), str):
            texts = self.text(better), self.text(worse)
            whole = all(text.startswith("\n\nHuman:") for text in texts)
            if not explicit or (whole and self.repeats_prompt(os.path.commonprefix(texts))):
                prompt, chosen, rejected = _part_texts(*texts)
                if self.text("system", optional=True):
                    prompt = transcript(self.with_system(turns(prompt)))
                return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        if explicit and a and a[0]["role"] == "assistant":
            prompt, shared = self.prompt(), 0
        else:  # whole dialogues: the replies start at the last assistant turn that both reach alike
            opening = self.messages("prompt") if isinstance(self.get("prompt"), list) else []
            if not all(message in a for message in opening):
                a, b = opening + a, opening + b
            elif explicit and not opening and not self.repeats_prompt(spoken(a)):
                raise BadRow(
                    f"{self.columns[better]!r} is a whole dialogue, which does not hold the row's "
                    "prompt. Put the prompt into both dialogues, or remove its column."
                )
            starts = [
                n
                for n in range(1, min(len(a), len(b)))
                if a[:n] == b[:n] and a[n]["role"] == b[n]["role"] == "assistant"
            ]
            if not starts:
                raise LeftOut("the two sides share no prompt")
            shared = starts[-1]
            prompt = transcript(self.with_system(a[:shared]))
        chosen, rejected = self.answer(better, a[shared:]), self.answer(worse, b[shared:])
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _part_texts(a: str, b: str) -> tuple[str, str, str]:
    """The prompt that two whole texts share, and what follows it in each."""
    if all(re.match(r"\s*(Human|System):", text) for text in (a, b)):
        if OPEN_TURN not in a:  # a Windows editor rewrote the line ends, markers included
            a, b = a.replace("\r\n", "\n"), b.replace("\r\n", "\n")
        a, b = "\n\n" + a.lstrip(), "\n\n" + b.lstrip()
        before, marker, _ = os.path.commonprefix([a, b]).rpartition(OPEN_TURN)
        if not marker:
            raise LeftOut("the two sides share no prompt")
        end = len(before + marker)
        return a[:end], a[end:].removeprefix(" "), b[end:].removeprefix(" ")
    shared = os.path.commonprefix([a, b])
    end = max(shared.rfind(" "), shared.rfind("\n"))  # never cut inside a word
    if end < 0 and not shared.isascii():  # a script that is written without spaces
        end = len(shared)
    if end <= 0:
        raise BadRow(
            "there is no 'prompt' field, and the two sides do not start with the same words. "
            "If the prompt has another name, map it: columns={'prompt': 'its name'}."
        )
    return a[:end], a[end:], b[end:]
