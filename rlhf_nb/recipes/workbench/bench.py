"""Opening finished runs, and models named by the user, for the widgets. Nothing is trained."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from rlhf_nb.course import data_file
from rlhf_nb.errors import InputError
from rlhf_nb.files import short_name
from rlhf_nb.models import LanguageModel, Loading
from rlhf_nb.models.finished import FinishedRun, once, sampling_of
from rlhf_nb.recipes.generating import Judged
from rlhf_nb.recipes.lesson import lessons, resolve
from rlhf_nb.recipes.run import finished_runs, stale_inputs
from rlhf_nb.recipes.vas.steps import value_labels
from rlhf_nb.recipes.workbench import Workbench
from rlhf_nb.records import Row, read_jsonl, read_rows
from rlhf_nb.records.labels import Labels, pair_key
from rlhf_nb.rewards import Embedder, Reward, implied_reward, open_reward, relevance
from rlhf_nb.rewards.opening import one_by_one
from rlhf_nb.tasks import Task, task_for
from rlhf_nb.tasks.cases import cases
from rlhf_nb.tasks.desk import Desk
from rlhf_nb.training.saved import is_run

_YOURS = "your reward model"  # trained on the labels, with `<output_dir>/mine` as its output_dir
_RESCORED = 300  # unlabelled pairs that it scores when the workbench opens


class _OnDemand(Mapping[str, Reward]):
    """Rewards that load when they are first looked up."""

    def __init__(self, makers: Mapping[str, Callable[[], Reward]]) -> None:
        self._makers = {name: cache(maker) for name, maker in makers.items()}

    def __getitem__(self, name: str) -> Reward:
        reward = self._makers[name]()
        reward.name = name  # so that every widget calls it what the inspector's list does
        return reward

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


class Bench:
    """What the workbench's settings can open: the runs in `output_dir`, and what they name."""

    def __init__(self, settings: Workbench) -> None:
        self.settings, self.folder = settings, settings.output_dir
        self._adds = {name: each.offers for name, each in lessons().items()}
        others = sorted(p.name for p in self.folder.glob("*/") if not p.suffix[1:].isdigit())
        self._adds |= {
            n: "its model" for n in others if n not in lessons() and is_run(self.folder / n)
        }
        self.runs = {
            name: FinishedRun(self.folder / name, settings.precision)
            for name, adds in self._adds.items()
            if adds and (self.folder / name / "metrics.json").is_file()
        }
        self._plain = resolve("ppo", {"profile": settings.profile})
        self._held: list[Any] = []  # so that a cell which runs again finds its models loaded
        self._yours = self.folder / "mine" / "relabel"
        self._source = settings.data or self._usual_pairs()
        self.example: Row = next(self._rows())
        self.rewards: Mapping[str, Reward] = _OnDemand(self._reward_makers())
        desk = Desk(self._plain.model_copy(update={"data": None}))
        self.gold: Mapping[str, Reward] = _OnDemand(
            {
                name: partial(lambda key: desk.opinions[key], name)
                for name in ("warmth", "relevance")
            }
        )

    def summary(self) -> list[Row]:
        """A row for each lesson and each other run, which says whether it has finished."""

        def state(name: str) -> str:
            if name not in self.runs:
                advice = f"no finished run: use `rlhf-nb run {name}`"
                return advice if name in lessons() else "unfinished"
            stale = " and ".join(stale_inputs(self.folder / name))
            return f"finished, but {stale} has changed since" if stale else "finished"

        return [
            {"run": n, "adds": adds, "state": state(n)} for n, adds in self._adds.items() if adds
        ]

    def players(self, run: str | None = None) -> dict[str, Any]:
        """The arguments of `playground`: for one run, or else for `model` and the usual runs.

        A lesson with a task of its own opens only if it is named, or alone.
        """
        model, every = self.settings.model, [n for n, each in self.runs.items() if each.generates]
        if run and run not in every:
            raise InputError(f"There is no finished run of {run} with a policy in {self.folder}.")
        usual = [
            n for n in every if n not in lessons() or issubclass(lessons()[n].settings, Judged)
        ]
        names = [run] if run else usual or every[: not model]
        starts = {name.upper(): self.runs[name].start() for name in names}
        policies = {}
        for name in names:
            for label, policy in self.runs[name].policies().items():
                policies[label], starts[label] = policy, starts[name.upper()]
        if model and not run:
            label = Path(model).name
            starts[label] = once(LanguageModel.load, model, Loading(self.settings.precision))
            policies |= {label: starts[label]} if names else {}
        if not starts:
            raise InputError("There is no language model to open. Set model, or run lesson 03.")
        self._held += starts.values()
        start, first = next(iter(starts.values())), self.runs[names[0]] if names else None
        task = self._own_task(first) if first and names[0] not in usual else None
        row = task.splits.heldout[0] if task else self._question(first)
        rewards = task.opinions if task and task.opinions else self.rewards
        return {
            "start": start,
            "sampling": first.sampling(start) if first else sampling_of(start),
            "reward": rewards[next(iter(rewards))],
            "prompt": row["prompt"],
            "row": row,
            "policies": policies,
            "guide": next(filter(None, (self.runs[name].guide() for name in names)), None),
            "starts": starts,
            "seed": self.settings.seed,
        }

    @property
    def has_players(self) -> bool:
        return bool(self.settings.model or any(run.generates for run in self.runs.values()))

    def steering(self) -> dict[str, Any]:
        """The arguments of `vas_microscope`."""
        found = self.players("vas")
        base, guide = found["start"], found["guide"]
        shown = {"base": base, "guide": guide, "names": value_labels(guide)}
        return shown | {key: found[key] for key in ("sampling", "prompt")}

    @cached_property
    def pairs(self) -> Path | str | list[Row]:
        """Once a reward model has learnt from the labels, its scores say what to label next."""
        if self._yours not in finished_runs(self._yours):
            return (
                list(self._rows()) if self.settings.split or self.settings.columns else self._source
            )
        unscored: Row = dict.fromkeys(("score_chosen", "score_rejected", "flipped", "scored_by"))
        rows = [row | unscored for row in self._rows()]
        labelled = Labels(self.folder / "labels.jsonl").read()
        left = [
            r for r in rows if pair_key(r["prompt"], r["chosen"], r["rejected"]) not in labelled
        ]
        some, reward = left[:: len(left) // _RESCORED + 1], self.rewards[_YOURS]
        prompts = [row["prompt"] for row in some for _ in range(2)]
        scores = reward(prompts, [row[side] for row in some for side in ("chosen", "rejected")])
        for row, (chosen, rejected) in zip(some, scores.view(-1, 2).tolist(), strict=True):
            row.update(score_chosen=chosen, score_rejected=rejected)
            row["scored_by"] = f"{_YOURS} ({short_name(reward.models[0])})"
        return rows

    def _usual_pairs(self) -> Path | list[Row]:
        """Lesson 02's, from its latest run on anything but the labels; or else the desk's."""
        for folder, metrics in finished_runs(self.folder / "relabel").items():
            if Path(metrics["settings"].get("data") or "").name != "labels.jsonl":
                if (folder / "relabelled.jsonl").is_file():
                    return folder / "relabelled.jsonl"
        return cases()

    def _rows(self) -> Iterator[Row]:
        if isinstance(self._source, list):
            return iter(self._source)
        s = self.settings
        return read_rows(self._source, "pairs", split=s.split, columns=s.columns)

    def _own_task(self, run: FinishedRun) -> Task | None:
        """The course's task that a lesson's run was on. A stored embedder might hold code."""
        s = run.settings | {"embedder": self._plain.embedder, "eval_data": None, "eval_split": None}
        task = task_for(lessons()[run.folder.name].settings.model_construct(**s))
        return None if s.get("data") or type(task) is Task else task

    def _question(self, run: FinishedRun | None) -> Row:
        """A row that the run did not train on."""
        file = run and run.folder / "heldout.jsonl"
        row = next(read_jsonl(file)) if file and file.is_file() else self.example
        return {name: value for name, value in row.items() if name not in ("before", "after")}

    def _reward_makers(self) -> dict[str, Callable[[], Reward]]:
        """The user's own first. A function that only a run's settings name is never executed."""
        s, specs = self.settings, dict[str, tuple[Any, Mapping[str, Any]]]()
        fed = {"reward_template": s.reward_template, "reward_label": s.reward_label}
        specs |= {Path(spec).name: (spec, fed) for spec in (s.reward, s.reward_model) if spec}
        if self._yours in finished_runs(self._yours):
            specs[_YOURS] = self._yours / "reward_model", {}
        for name, run in self.runs.items():
            given = str(run.settings.get("reward_model") or "")
            may_be_code = Path(given).is_file() or re.search(r"\.(py:|toml$)", given, re.I)
            if source := next(iter(run.models("reward")), "" if may_be_code else given):
                label = "reward model" if name == "relabel" else f"{name}'s reward model"
                specs.setdefault(label, (source, run.settings))
        if "evaluator" in self.runs:
            specs.setdefault("rubric", (data_file("support_desk.rubric"), {}))
        makers: dict[str, Any] = {name: partial(self._reward, *how) for name, how in specs.items()}
        if "dpo" in self.runs:
            makers["DPO's implicit reward"] = self._implied
        return makers | {"similarity": lambda: relevance(once(Embedder, self._plain.embedder))}

    def _reward(self, spec: str | Path, fed: Mapping[str, Any]) -> Reward:
        how: Row = {"template": fed.get("reward_template"), "label": fed.get("reward_label")}
        how["evaluator"] = self.folder / "evaluator" if "evaluator" in self.runs else None
        reward = one_by_one(open_reward(spec, Loading(self.settings.precision), **how))
        if is_run((path := Path(spec).absolute()).parent):
            # Every run calls its own `reward_model`, so the credit says which output_dir it is in.
            reward.models = ["/".join(path.parts[-3:])]
        return reward

    def _implied(self) -> Reward:
        run = self.runs["dpo"]
        return implied_reward([*run.policies().values()][-1], run.start(), run.settings["beta"])
