"""Measuring a policy on prompts that it did not train on."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_nb.maths import sequence_logprobs
from rlhf_nb.maths.intervals import mean_interval
from rlhf_nb.models import Guide, LanguageModel, Samples, Sampling
from rlhf_nb.models.hardware import return_free_memory
from rlhf_nb.models.tree_decoder import PromptMemory
from rlhf_nb.recipes.draws import Drawn, KeptDraw, draws_folder
from rlhf_nb.recipes.scoring import named_loader, tried
from rlhf_nb.records import Row, write_jsonl
from rlhf_nb.rewards import Judge, Reward
from rlhf_nb.runs.lessons.common import Generating, Judged, Settings
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.training.health import check_cut_off, warn_of_constant
from rlhf_nb.runs.training.stage import in_batches, seed_from
from rlhf_nb.tasks.reverse_prompting import RULES
from rlhf_nb.tasks.splits import Case, case_of
from rlhf_nb.tasks.task import Task


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def copied_share(prompt: str, reply: str) -> float:
    """The share of the reply's words that are also in the prompt."""
    said, words = set(_words(prompt)), _words(reply)
    return sum(word in said for word in words) / max(len(words), 1)


def interval(values: Tensor, cases: Sequence[Hashable]) -> tuple[float, float, float]:
    """`mean_interval` over the cases or, on the desk, over their situations."""
    return mean_interval(values, [c.situation if isinstance(c, Case) else c for c in cases])


def headline(
    name: str, before: Tensor, after: Tensor, groups: Sequence[Hashable]
) -> dict[str, Any]:
    """The paired gain, with its interval taken over `groups`: the held-out cases."""
    before, after = before.cpu().double(), after.cpu().double()
    _, low, high = interval(after - before, groups)
    return {
        "name": name,
        "before": before.mean().item(),
        "after": after.mean().item(),
        "gain_ci95": [low, high],
        "n": len(before),
        "cases": len(set(groups)),
    }


@dataclass
class Verdict:
    """Replies, with a number for each under every measure."""

    samples: Samples
    scores: dict[str, Tensor]

    def __getitem__(self, index: Tensor) -> "Verdict":
        return Verdict(self.samples[index], {name: s[index] for name, s in self.scores.items()})

    @property
    def cases(self) -> list[Hashable]:
        return [case_of(row) for row in self.samples.rows]

    def commonest_opening(self) -> tuple[str, float]:
        """The first three words that most replies have, and the share of replies with them."""
        openings = Counter(" ".join(_words(reply)[:3]) for reply in self.samples.replies)
        [(opening, count)] = openings.most_common(1)
        return opening, count / len(self.samples)

    def summary(self) -> dict[str, float]:
        """Each measure's mean, and two signs of collapse, in which case and marks do not count."""
        distinct = {tuple(_words(reply)) for reply in self.samples.replies}
        means = {name: scores.float().mean().item() for name, scores in self.scores.items()}
        same = self.commonest_opening()[1]
        return means | {"same_opening": same, "distinct": len(distinct) / len(self.samples)}

    def progress(self) -> dict[str, Any]:
        """What a stage's periodic evaluation records: the first four samples, and the best."""
        scores = self.scores["reward"]
        names = ("min", "q1", "median", "q3", "max")
        quantiles = zip(names, scores.quantile(torch.linspace(0, 1, 5)).tolist(), strict=True)
        shown = [
            {
                "prompt": self.samples.prompts[i],
                "reply": self.samples.replies[i],
                "reward": scores[i].item(),
            }
            for i in (*range(min(4, len(scores))), int(scores.argmax()))
        ]
        spread = scores.std().item() if len(scores) > 1 else 0.0
        return self.summary() | {
            "reward_std": spread,
            **{f"reward_{k}": v for k, v in quantiles},
            "samples": shown,
        }


class Examiner:
    """Samples and scores replies. Every policy gets the same random numbers, so gains are paired.

    `measures` maps names to rewards, and `main` names the one that gives the headline.
    """

    def __init__(
        self,
        start: LanguageModel,
        sampling: Sampling,
        measures: Mapping[str, Reward],
        *,
        main: str = "reward",
        samples: int = 1,
        seed: int = 0,
        _draws: Path | None = None,
    ) -> None:
        self.start, self.sampling, self.measures = start, sampling, dict(measures)
        self.main, self.n, self.seed = main, samples, seed
        self._draws = _draws
        self._memory = PromptMemory()  # one policy after another is asked the same prompts

    def __call__(
        self, policy: LanguageModel, rows: Sequence[Row], guide: Guide | None = None
    ) -> Verdict:
        """A judge that compares gives each reply's chance against the start's, and that 0.5."""
        verdict = self.score(*self.draw(policy, rows, self.n, guide))
        judges = {k: m for k, m in self.measures.items() if isinstance(m, Judge) and m.compares}
        if judges and (guide or policy is not self.start):
            ours, theirs = verdict.samples, self.draw(self.start, rows, self.n)[0]
            for name, judge in judges.items():
                verdict.scores[name] = judge.prefers(ours.prompts, ours.replies, theirs.replies)
        return verdict

    def draw(
        self,
        policy: LanguageModel,
        rows: Sequence[Row],
        n: int,
        guide: Guide | None = None,
        purpose: str = "examining",
    ) -> tuple[Samples, Tensor]:
        """`n` replies to each row, and each one's log π - log π_start, whose mean is the KL."""
        sampling, size = self.sampling, max(1, self.sampling.batch_size // n)
        memory = self._memory if purpose == "examining" else None

        def anew(part: list[Row], seed: int) -> Drawn:
            samples = policy.sample(part, sampling, n, seed=seed, guide=guide, _memory=memory)
            kl = [0.0] * len(samples)
            if sampling.temperature:
                kl = log_ratios(samples, policy, self.start, sampling).tolist()
            return list(zip(samples.without_trunk(), kl, strict=True))

        def work(at: Sequence[int]) -> Drawn:
            part, seed = [rows[i] for i in at], seed_from(self.seed, purpose, at[0])
            if guide or not (memory and self._draws):
                return anew(part, seed)
            kept = KeptDraw.of(self._draws, [policy, self.start], part, sampling, n, seed)
            if not (drawn := kept.read([row for row in part for _ in range(n)])):
                kept.write(drawn := anew(part, seed))
            return drawn

        return_free_memory()
        drawn = in_batches(work, range(len(rows)), size, purpose)
        return_free_memory()
        return Samples([sample for sample, _ in drawn], policy.device), torch.tensor(
            [kl for _, kl in drawn]
        )

    def score(self, samples: Samples, kl: Tensor) -> Verdict:
        even = torch.full((len(samples),), 0.5)
        scores = {k: even if m.compares else m.of(samples).cpu() for k, m in self.measures.items()}
        copied = torch.tensor([copied_share(s.row["prompt"], s.reply) for s in samples])
        lengths = samples.mask.sum(dim=1).float().cpu()
        cut = (~samples.finished).float().cpu()
        if self.sampling.temperature:  # greedy replies are no sample, so they estimate no KL
            scores["kl"] = kl
        return Verdict(samples, scores | {"copied": copied, "tokens": lengths, "cut_off": cut})

    def conclude(
        self, run: Run[Settings], before: Verdict, after: Verdict, name: str = ""
    ) -> dict[str, Any]:
        """Write `heldout.jsonl`, and return the headline."""
        write_heldout(run, before.samples.rows, before.samples.replies, after.samples.replies)
        name = name or ("gold warmth" if self.main == "warmth" else self.measures[self.main].name)
        check_cut_off(
            run.settings, max(v.summary()["cut_off"] for v in (before, after)), "held-out"
        )
        if "reward" in self.measures and not self.measures["reward"].compares:
            both = torch.cat([before.scores["reward"], after.scores["reward"]])
            if both.min() == both.max():
                warn_of_constant("on the held-out prompts")
        if self.main in self.measures and self.measures[self.main].compares:
            name += ": win rate against the start"
        if self.main == "reward":
            name += " (the training reward, so not independent)"
        result = headline(name, before.scores[self.main], after.scores[self.main], before.cases)
        return result | {"independent": self.main != "reward"}


def write_heldout(
    run: Run[Settings], rows: Sequence[Row], before: Sequence[str], after: Sequence[str]
) -> None:
    lines = [
        {"prompt": row["prompt"], "before": a, "after": b}
        | {key: row[key] for key in ("fact", "news") if key in row}
        for row, a, b in zip(rows, before, after, strict=True)
    ]
    run.write(lambda: write_jsonl(run.folder / "heldout.jsonl", lines))


def examiner_for(
    run: Run[Generating],
    task: Task[Generating],
    start: LanguageModel,
    sampling: Sampling,
    reward: Reward,
) -> Examiner:
    """The headline is `judge`'s; else the gold judge's, in the story; else the reward's."""
    s, measures = run.settings, {"reward": reward} | task.judges
    main = next(iter(task.judges), "reward") if task.story else "reward"
    if s.judge:
        measures["judge"], main = tried(named_loader(run, s.judge)(), task.splits.train), "judge"
    samples = s.eval_samples if isinstance(s, Judged) else 1
    return Examiner(
        start, sampling, measures, main=main, samples=samples, seed=s.seed, _draws=draws_folder(s)
    )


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


def changes(before: Verdict, after: Verdict) -> dict[str, tuple[float, float, float]]:
    """Each measure's paired change, and the ends of its interval."""
    return {k: interval(after.scores[k] - old, before.cases) for k, old in before.scores.items()}


@torch.no_grad()
def log_ratios(
    samples: Samples, policy: LanguageModel, start: LanguageModel, sampling: Sampling
) -> Tensor:
    """log π(reply) - log π_start(reply) for each sample. Greedy ones use temperature 1."""
    ours, temperature = samples.pad([s.logprobs for s in samples]), sampling.temperature or 1.0
    if samples[0].unguided_logprobs is not None:
        theirs = samples.pad([s.unguided_logprobs for s in samples])
    elif policy is start:
        theirs = ours
    else:
        cut = sampling.top_k or sampling.top_p < 1 or not sampling.temperature
        if cut or policy.rounds_by_batch:  # then what was recorded in the draw will not do
            ours = policy.logprobs(samples, temperature)
        theirs = start.logprobs(samples, temperature)
    return sequence_logprobs(ours - theirs, samples.mask).cpu()
