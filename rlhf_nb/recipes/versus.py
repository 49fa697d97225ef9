"""`rlhf-nb versus`: two runs or models on the same prompts, under one judge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlhf_nb import notices
from rlhf_nb.errors import InputError
from rlhf_nb.models import Guide, LanguageModel, Loading, Sampling
from rlhf_nb.models.loading import adapter_base
from rlhf_nb.recipes.audit import chances, estimate
from rlhf_nb.recipes.building import sampling_for
from rlhf_nb.recipes.finished_runs import FinishedRun
from rlhf_nb.recipes.verdict import Examiner
from rlhf_nb.records import Row, read_jsonl
from rlhf_nb.rewards import Reward
from rlhf_nb.runs.lessons.common import Generating, Judged
from rlhf_nb.runs.lessons.schema import GRPO
from rlhf_nb.runs.paths import locate
from rlhf_nb.runs.storage.folder import fingerprint
from rlhf_nb.tasks import task_for
from rlhf_nb.tasks.pairs import wins


def run_in(name: str) -> FinishedRun | None:
    """The run in this folder; None if it names a model."""
    if not any(Path(name, file).is_file() for file in ("run.json", "metrics.json")):
        locate("model", name)
        return None
    run = FinishedRun(Path(name).resolve())
    if not (isinstance(run.settings, Generating) and run.lesson.stage):
        raise InputError(f"{name} leaves no policy. Name a run that does, such as ppo, or a model.")
    return run


def heldout_of(run: FinishedRun) -> list[Row]:
    """With all their columns, if the run's data can still be read."""
    asked = {row["prompt"]: row for row in read_jsonl(run.folder / "heldout.jsonl")}
    try:
        whole = {row["prompt"]: row for row in task_for(run.settings).splits.heldout}
    except InputError:
        whole = {}
    return [whole.get(prompt, row) for prompt, row in asked.items()]


def gold_judge(runs: Sequence[FinishedRun]) -> Reward:
    s = runs[0].settings if runs else None
    if not isinstance(s, Judged | GRPO) or s.data or not (judges := task_for(s).judges):
        raise InputError("Give --judge. Only runs on the course's tasks have a judge of their own.")
    return next(iter(judges.values()))


@dataclass
class Side:
    name: str
    policy: LanguageModel
    start: LanguageModel
    guide: Guide | None = None
    run: FinishedRun | None = None

    @classmethod
    def open(cls, name: str, run: FinishedRun | None) -> "Side":
        if run is None:
            model = LanguageModel.load(name, Loading(max_length=2048))
            base = adapter_base(Path(name)) if not Path(name, "recipe.json").is_file() else None
            template = model.codec.tokenizer.chat_template
            options = Loading(template=template, max_length=2048)
            return cls(name, model, LanguageModel.load(base, options) if base else model)
        start = run.start()
        if run.lesson.name == "vas":
            return cls(name, start, start, run.guide(), run)
        return cls(name, run.policy(str(run.lesson.stage)) or start, start, None, run)

    @property
    def origin(self) -> str:
        source = Path(self.start.source)
        return fingerprint(source) if source.is_dir() else self.start.source


def versus(
    a: Side, b: Side, rows: Sequence[Row], judge: Reward, *, seed: int = 0, **given: Any
) -> tuple[dict[str, Any], list[Row]]:
    """The result, and the replies. `given` overrules the first run's way of sampling."""
    first = next((side for side in (a, b) if side.run), a)
    sampling = Sampling(128, 0.7, stop=("\nHuman:",))
    if first.run:
        sampling = sampling_for(first.run.settings, first.start)
    sampling = replace(sampling, **{k: v for k, v in given.items() if v is not None})
    prompts, replies, sides = [row["prompt"] for row in rows], [], {}
    for key, side in (("a", a), ("b", b)):
        for each in (side.policy, side.start):  # both must read the same part of a long prompt
            each.codec.max_length = min(s.start.codec.max_length for s in (a, b))
        own = (
            replace(sampling, stop=sampling_for(side.run.settings, side.start).stop)
            if side.run
            else sampling
        )
        verdict = Examiner(side.start, own, {}, seed=seed)(side.policy, rows, side.guide)
        kl = verdict.scores.get("kl") if a.origin == b.origin else None
        replies.append(verdict.samples.replies)
        sides[key] = {
            "name": side.name,
            "tokens": estimate(verdict.scores["tokens"], prompts),
            "characters": sum(map(len, replies[-1])) / len(rows),
            "cut_off": (cut := verdict.scores["cut_off"].mean().item()),
            "kl": None if kl is None else estimate(kl, prompts),
        }
        if cut > 0.25 and not side.start.codec.continues:
            notices.warn(
                f"{key} cut off",
                f"{cut:.0%} of {side.name}'s replies were cut off. Raise --max-new-tokens.",
            )
    outcomes = wins(chances(judge, rows, *replies) - 0.5)
    result = {
        "judge": judge.name,
        "prompts": len(rows),
        "win_rate_of_a": estimate(outcomes, prompts),
        **{
            name: int((outcomes == x).sum())
            for name, x in (("a_wins", 1), ("ties", 0.5), ("b_wins", 0))
        },
        **sides,
        "sampling": {"seed": seed}
        | {k: getattr(sampling, k) for k in ("max_new_tokens", "temperature")},
    }
    columns = zip(prompts, *replies, outcomes.tolist(), strict=True)
    return result, [dict(zip(("prompt", "a", "b", "a_wins"), row, strict=True)) for row in columns]
