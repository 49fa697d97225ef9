"""Lesson 08's steps: reopening the runs of lessons 03 and 04, and matching the methods' KL."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlhf_nb.errors import InputError
from rlhf_nb.evaluation.verdict import Examiner, Verdict, gain, interval
from rlhf_nb.files import read_json
from rlhf_nb.maths import best_of_n_kl_bound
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

Points = dict[float, Verdict]  # a method's measured points, by their scale or their N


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

    def ppo_start(self) -> LanguageModel:
        """A fresh copy of the starting policy, as PPO began with it."""
        return trainable(self.examiner.start, self.ppo_settings)

    def ppo_policy(self, stage: str = "ppo") -> LanguageModel | None:
        """The policy at the end of this stage of lesson 03, if that stage was run."""
        saved = checkpoints(self.ppo_folder / "checkpoints" / stage)
        if not saved and stage == "ppo":
            raise InputError(f"{self.ppo_folder} has lost its checkpoints. Run ppo again.")
        if not saved:
            return None
        load_weights(policy := self.ppo_start(), saved[max(saved)])
        return policy

    @cached_property
    def _value_models(self) -> list[ValueModel]:
        options = loading(self.vas_settings, template="auto", trust_remote_code=False)
        names = ("value_model", "relevance_model")
        models = [ValueModel.load(self.vas_folder / name, options) for name in names]
        theirs = self.examiner.start.transformer.get_input_embeddings().weight
        for own in (model.transformer.get_input_embeddings().weight for model in models):
            if (own.device, own.dtype) == (theirs.device, theirs.dtype) and own.equal(theirs):
                own.data = theirs.data  # most of a value model's size
        return models

    def guide(self, scale: float = 1.0) -> Guide:
        """Both value models, at `scale` times the strengths that lesson 04 chose."""
        chosen = SavedRun(self.vas_folder).holds["guide"]
        return Guide(self._value_models, [scale * x for x in chosen["strengths"]], chosen["k"])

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


def kl_of(verdict: Verdict) -> float:
    return verdict.scores["kl"].mean().item()


def common_n(ns: Sequence[int], ends: Sequence[Verdict]) -> int:
    """The largest N whose KL bound all these policies reach; or else the smallest N."""
    reach = min(map(kl_of, ends))
    return max((n for n in ns if best_of_n_kl_bound(n) <= reach), default=min(ns))


def search(
    measure: Callable[[float], Verdict], end: Verdict, target: float, tolerance: float, tries: int
) -> Points:
    """Look for the scale that gives the `target` KL. It reads no other score.

    `end` is the point at scale 1. Returns every point that was measured, the lowest scale first.
    """
    points, scale, low, high = {1.0: end}, 1.0, 0.0, 1.0
    while len(points) <= tries and abs((kl := kl_of(points[scale])) - target) > tolerance:
        low, high = (scale, high) if kl < target else (low, scale)
        if low == high:  # even the whole change gives too little KL
            break
        guess = _next_scale(scale, kl, kl_of(end), target) if kl > 0 else high
        scale = guess if low < guess < high else (low + high) / 2
        points[scale] = measure(scale)
    return dict(sorted(points.items()))


def _next_scale(scale: float, kl: float, end_kl: float, target: float) -> float:
    """KL grows about as a power of the scale: 1.25 at first, and then what the last try showed."""
    power = 1.25 if scale == 1 else math.log(kl / end_kl) / math.log(scale)
    return float(scale * (target / kl) ** (1 / max(power, 1)))


def nearest(points: Points, target: float) -> float:
    """The scale, or the N, of the point whose KL is nearest to the target."""
    return min(points, key=lambda key: abs(kl_of(points[key]) - target))


def frontier_rows(start: Verdict, paths: Mapping[str, Points]) -> list[dict[str, Any]]:
    """Every measured point, for `metrics.json`. There, `gold` is another name for `good`."""
    rows = []
    for method, points in paths.items():
        for key, point in points.items():
            means, bound = point.summary(), method == "best_of_n"
            gained = gain(start.scores["good"], point.scores["good"], start.cases)
            row = {"method": method, "n" if bound else "scale": key, **means, "gold": means["good"]}
            row |= {"gold_gain_ci95": list(gained[1:]), "kl_is_upper_bound": bound}
            rows.append(row | {"kl_ci95": list(interval(point.scores["kl"], point.cases)[1:])})
    return rows


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
