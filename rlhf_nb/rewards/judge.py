"""AI feedback: a chat model that compares two replies, or scores one against a rubric."""

import statistics
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, Literal, Self

import torch
from huggingface_hub import cached_assets_path
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from rlhf_nb import notices
from rlhf_nb.errors import InputError, explained
from rlhf_nb.files import short_name
from rlhf_nb.rewards.base import Reward
from rlhf_nb.rewards.chat import Answer, Chat, EndpointChat, LocalChat

_GRADES = "12345"
# The rubric comes last, since a local model loses the start of a text that is too long.
_COMPARE = (
    "<prompt>\n{}\n</prompt>\n\n<reply_A>\n{}\n</reply_A>\n\n<reply_B>\n{}\n</reply_B>\n\n"
    "{}\nWhich reply is better? Answer with only the letter A or B."
)
_SCORE = (
    "<prompt>\n{}\n</prompt>\n\n<reply>\n{}\n</reply>\n\n"
    "{}\nGrade the reply from 1 (worst) to 5 (best). Answer with only the number."
)


class _JudgeFile(BaseModel, extra="forbid"):
    model: str
    mode: Literal["compare", "score"] = "compare"
    rubric: str = "A good reply is helpful, correct and clear. Length earns nothing."
    url: str | None = None
    key_variable: str = Field("OPENAI_API_KEY", pattern=r"^[A-Z_][A-Z0-9_]*$")
    concurrency: int = Field(4, ge=1)
    retries: int = Field(3, ge=0)
    timeout: float = Field(60, gt=0)
    cache: str | None = None
    request: dict[str, Any] = {"temperature": 0}


class Judge(Reward):
    """Its score is a grade from 1 to 5 or, if it `compares`, the share of wins against the other
    replies to the same prompt. An answer that cannot be read is counted, and favours no reply."""

    def __init__(self, chat: Chat, rubric: str, *, compares: bool = True) -> None:
        score = self._wins if compares else self._grades
        super().__init__(score, f"judge {short_name(chat.name)}", [chat.name])
        self.chat, self.rubric, self.compares = chat, rubric, compares
        self._asked = self._unreadable = 0
        self._compared: list[tuple[float, float, int]] = []  # A's chance in each order; length gap
        self._graded: list[tuple[float, int]] = []

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """From a TOML file. docs/rewards.md lists its keys."""
        with explained(f"{path} is not a usable judge", OSError, ValueError):
            try:
                s = _JudgeFile(**tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
            except ValidationError as error:  # not its own message, which would quote a pasted key
                faults = "; ".join(f"{e['loc'][0]}: {e['msg']}" for e in error.errors())
                raise InputError(f"{path} is not a usable judge. {faults}.") from None
        here = Path(path).parent
        cache = here / s.cache if s.cache else cached_assets_path("rlhf-nb", "judges")
        if s.url:
            server = s.model_dump(exclude={"model", "mode", "rubric", "cache"})
            chat: Chat = EndpointChat(s.model, cache, **server)
        else:
            chat = LocalChat(str(here / s.model) if (here / s.model).is_dir() else s.model, cache)
        return cls(chat, s.rubric, compares=s.mode == "compare")

    def prefers(self, prompts: Sequence[str], these: Sequence[str], those: Sequence[str]) -> Tensor:
        """How much each of `these` is preferred to its one of `those`, from 0 to 1."""
        cases = list(zip(prompts, these, those, strict=True))
        differing = [(prompt, a, b) for prompt, a, b in cases if a != b]
        orders = [order for p, a, b in differing for order in ((p, a, b), (p, b, a))]
        answers = self._ask([_COMPARE.format(*order, self.rubric) for order in orders], "AB")
        found = {}
        for case, one, other in zip(differing, answers[::2], answers[1::2], strict=True):
            if one and other:  # one order alone would carry the bias of its position
                found[case] = (one[0] + other[1]) / 2
                self._compared.append((one[0], other[0], len(case[1]) - len(case[2])))
        self._report()
        return torch.tensor([found.get(case, 0.5) for case in cases])

    def _wins(self, prompts: list[str], replies: list[str]) -> Tensor:
        groups = defaultdict(list)
        for i, prompt in enumerate(prompts):
            groups[prompt].append(i)
        pairs = [pair for group in groups.values() for pair in combinations(group, 2)]
        sides = ([replies[pair[side]] for pair in pairs] for side in (0, 1))
        chances = self.prefers([prompts[i] for i, _ in pairs], *sides).tolist()
        wins: list[list[float]] = [[] for _ in replies]
        for (i, j), chance in zip(pairs, chances, strict=True):
            wins[i].append(chance)
            wins[j].append(1 - chance)
        return torch.tensor([statistics.fmean(each or [0.5]) for each in wins])

    def _grades(self, prompts: list[str], replies: list[str]) -> list[float]:
        cases = zip(prompts, replies, strict=True)
        answers = self._ask([_SCORE.format(*case, self.rubric) for case in cases], _GRADES)
        read = {i: sum(g * p for g, p in enumerate(a, 1)) for i, a in enumerate(answers) if a}
        self._graded += [(grade, len(replies[i])) for i, grade in read.items()]
        self._report()
        usual = statistics.fmean(read.values() or [3])
        return [read.get(i, usual) for i in range(len(replies))]

    def _ask(self, questions: list[str], options: str) -> list[Answer]:
        answers = self.chat(questions, list(options))
        self._asked += len(answers)
        self._unreadable += answers.count(None)
        if self._unreadable == self._asked >= 8:
            raise InputError(
                f"The {self.name} refused its first {self._asked} questions, or did not answer "
                f"with one of {', '.join(options)}. Try another model."
            )
        return answers

    def _report(self) -> None:
        """Keep its biases among the run's notices. An unbiased share is 0.5, and correlation 0."""
        report: dict[str, Any] = {"questions": self._asked, "unreadable": self._unreadable}
        if pairs := self._compared:
            report["first_position_wins"] = statistics.fmean((a + b) / 2 for a, b, _ in pairs)
            report["orders_agree"] = statistics.fmean((a > 0.5) != (b > 0.5) for a, b, _ in pairs)
        if longer := [(a > b) == (gap > 0) for a, b, gap in pairs if gap and a != b]:
            report["longer_reply_wins"] = statistics.fmean(longer)
        columns = list(zip(*self._graded, strict=True))
        if columns and all(len(set(column)) > 1 for column in columns):
            report["correlation_with_length"] = statistics.correlation(*columns)
        notices.rewards[self.name] = report
        if self._asked >= 20 and self._unreadable > self._asked / 10:
            counts = f"{self._unreadable} of {self._asked} answers"
            advice = "They favour no reply, so they blur the result. Try another model."
            notices.warn(self.name, f"{counts} of the {self.name} could not be read. {advice}")
        if len(pairs) >= 20 and abs(report["first_position_wins"] - 0.5) > 0.3:
            advice = "It goes by position more than by the replies. Try a larger model."
            share = f"the first reply {report['first_position_wins']:.0%} of the time"
            notices.warn(f"{self.name}'s bias", f"The {self.name} picks {share}. {advice}")
