"""Lesson 08's contestants, reopened from the runs of lessons 03 and 04."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.evaluation.verdict import Examiner, Verdict, interval
from rlhf_nb.files import read_json
from rlhf_nb.models import Guide, LanguageModel, ValueModel
from rlhf_nb.recipes.building import loading, sampling_for, trainable
from rlhf_nb.recipes.compare import Compare
from rlhf_nb.recipes.ppo import PPO
from rlhf_nb.recipes.run import LessonRun
from rlhf_nb.recipes.scoring import lesson_02s
from rlhf_nb.recipes.vas import VAS
from rlhf_nb.rewards import classifier_reward
from rlhf_nb.rewards.base import remembering
from rlhf_nb.rewards.opening import open_reward_model
from rlhf_nb.tasks import case_of, task_for
from rlhf_nb.tasks.task import Task, total
from rlhf_nb.training import SavedRun
from rlhf_nb.training.checkpoints import checkpoints, load_weights

_MUST_AGREE = (
    *("reward_model", "reward_template", "reward_label"),
    *("embedder", "relevance_weight", "fit_weight"),
)


@dataclass
class Contest:
    """One starting policy and one reward, with what PPO and VAS made of them."""

    ppo_folder: Path
    vas_folder: Path
    ppo_settings: PPO
    vas_settings: VAS
    examiner: Examiner
    task: Task

    @classmethod
    def open(cls, run: LessonRun[Compare]) -> "Contest":
        s, folders = run.settings, (run.needs("ppo"), run.needs("vas"))
        runs = dict(zip(("ppo", "vas"), map(SavedRun, folders), strict=True))
        s.check_beside({name: each.settings for name, each in runs.items()})
        ppo, vas = PPO(**runs["ppo"].settings), VAS(**runs["vas"].settings)
        scorers = [each.metrics["used"].get("lesson relabel") for each in runs.values()]
        recipes = [read_json(folder / "warm_start" / "recipe.json") for folder in folders]
        ours, theirs = dict(ppo), dict(vas)
        unfair = [f"their {name} differs" for name in _MUST_AGREE if ours[name] != theirs[name]]
        if recipes[0] != recipes[1]:
            unfair.append("they start from different policies")
        if scorers[0] != scorers[1]:
            unfair.append("they had different reward models")
        if unfair:
            raise InputError(
                f"The ppo and vas runs here cannot be compared: {', and '.join(unfair)}. Run both "
                "on the support desk with the same model and seed, or use a new output_dir."
            )
        options = loading(ppo, precision=s.precision, trust_remote_code=s.trust_remote_code)
        start = LanguageModel.load(folders[0] / "warm_start" if recipes[0] else ppo.model, options)
        source, feeding = ppo.reward_model, dict[str, Any]()
        if not source:
            source, feeding = lesson_02s(run.needs("relabel", scorers[0]))
        given = {"template": ppo.reward_template, "label": ppo.reward_label}
        feeding |= {name: value for name, value in given.items() if value}
        learnt = remembering(classifier_reward(open_reward_model(source, options, **feeding)))
        own = {"eval_data": None, "eval_split": None, "eval_size": s.eval_size}
        task = task_for(ppo.model_copy(update=own | {"rehearse": s.rehearse}))
        learnt = task.calibrated(learnt)
        measures = {"reward": total(task.reward_parts(learnt)), "reward_model": learnt}
        # With PPO's sampling and seed, these are the very draws of lessons 03 and 04.
        sampling = sampling_for(ppo, start)
        how: dict[str, Any] = {
            "samples": s.eval_samples,
            "seed": ppo.seed,
            "draws": s.output_dir / ".draws",
        }
        how |= {"case_of": case_of, "columns": task.columns}
        examiner = Examiner(start, sampling, measures | task.judges, **how)
        run.samples_by(sampling)
        run.trains_on(row["prompt"] for row in task.splits.train)
        return cls(*folders, ppo, vas, examiner, task)

    def trainable(self, s: Compare) -> LanguageModel:
        """A fresh copy of the starting policy, for a method that trains in this lesson."""
        start = self.examiner.start
        if s.lora_rank:
            return start.with_lora(s.lora_rank, alpha=32, seed=s.seed)
        return trainable(start, self.ppo_settings)

    def ppo_policies(self, stage: str = "ppo") -> Iterator[LanguageModel]:
        """The policy at each checkpoint in turn. Each replaces the one before."""
        policy = trainable(self.examiner.start, self.ppo_settings)
        return at_checkpoints(policy, self.ppo_folder / "checkpoints" / stage)

    def guides(self) -> list[Guide]:
        """Both value models at each strength of lesson 04's sweep."""
        s, names = self.vas_settings, ("value_model", "relevance_model")
        options = loading(s, template="auto", trust_remote_code=False)
        models = [ValueModel.load(self.vas_folder / name, options) for name in names]
        theirs = self.examiner.start.transformer.get_input_embeddings().weight
        for own in (model.transformer.get_input_embeddings().weight for model in models):
            if (own.device, own.dtype) == (theirs.device, theirs.dtype) and own.equal(theirs):
                own.data = theirs.data  # most of a value model's size
        return [
            Guide(models, [x, s.relevance_mix * abs(x)], s.candidates) for x in sorted(s.strengths)
        ]

    def training_costs(self) -> dict[str, dict[str, Any]]:
        """Seconds as recorded by each lesson, and replies that the reward had to score."""
        ppo, vas = SavedRun(self.ppo_folder).metrics, SavedRun(self.vas_folder).metrics
        s = self.ppo_settings
        rollouts = len(ppo["history"]) * s.batch_size * s.samples_per_prompt * ppo["processes"]
        return {
            "best_of_n": {"training_seconds": 0, "replies_scored": 0},
            "ppo": {"training_seconds": round(ppo["training_seconds"]), "replies_scored": rollouts},
            "vas": {
                "training_seconds": round(vas["training_seconds"]),
                "replies_scored": vas["replies"],
            },
        }


def with_gold(verdict: Verdict) -> Verdict:
    """Add `gold`: whether a reply is good."""
    return replace(verdict, scores=verdict.scores | {"gold": verdict.scores["good"]})


def gain(before: Verdict, after: Verdict, key: str = "gold") -> tuple[float, float, float]:
    """The paired gain, and the ends of its interval."""
    return interval(after.scores[key] - before.scores[key], before.cases)


def gold_at(kl: float, path: Sequence[Verdict]) -> Tensor:
    """Each case's gold where the path first reaches this KL, between the points on either side."""
    for near, far in pairwise(path):
        low, high = near.summary()["kl"], far.summary()["kl"]
        if low < kl <= high:
            return near.scores["gold"].lerp(far.scores["gold"], (kl - low) / (high - low))
    return path[0 if kl <= 0 else -1].scores["gold"]


def frontier_rows(start: Verdict, paths: Mapping[str, Sequence[Verdict]]) -> list[dict[str, Any]]:
    return [
        {"method": method, **point.summary(), "gold_gain_ci95": list(gain(start, point)[1:])}
        | {"kl_is_upper_bound": method == "best_of_n"}
        for method, path in paths.items()
        for point in path
    ]


def at_checkpoints(policy: LanguageModel, folder: Path) -> Iterator[LanguageModel]:
    """The policy at each of a stage's checkpoints in turn. Each replaces the one before."""
    for path in checkpoints(folder).values():
        load_weights(policy, path)
        yield policy


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
