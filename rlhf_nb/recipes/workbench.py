"""Opening finished runs, and models named by the user, for the widgets. Nothing is trained."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from transformers import AutoTokenizer

from rlhf_nb.errors import InputError
from rlhf_nb.models import ActorCritic, Classifier, Guide, LanguageModel, Loading, ValueModel
from rlhf_nb.recipes.building import loading, sampling_for, trainable
from rlhf_nb.recipes.scoring import evaluator_loading
from rlhf_nb.recipes.value_models import value_labels
from rlhf_nb.records import Row, read_jsonl, read_rows
from rlhf_nb.rewards import (
    Embedder,
    Reward,
    Rubric,
    RubricReward,
    classifier_reward,
    instruction_similarity,
    load_function,
    relevance,
)
from rlhf_nb.runs.course import data_file
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.lessons.schema import OAIF, PPO, Generating, Policy, Workbench
from rlhf_nb.runs.settings import resolve
from rlhf_nb.runs.storage.checkpoints import checkpoints, load_weights
from rlhf_nb.runs.storage.folder import fingerprint, finished, stale_inputs
from rlhf_nb.tasks import task_for
from rlhf_nb.tasks.cases import desk_pairs, note_of

_OFFERED = {name: lesson for name, lesson in LESSONS.items() if lesson.offers}

# Whatever a widget still holds is found here, so running a cell again loads no second copy.
_loaded: "WeakValueDictionary[Hashable, Any]" = WeakValueDictionary()


def _once(load: Callable[..., Any], source: str | Path, *options: Hashable) -> Any:
    """`load(source, *options)`, unless it is in memory. Folders are known by their content."""
    key = load, fingerprint(Path(source)) if Path(source).is_dir() else source, options
    found = _loaded.get(key)
    if found is None:
        found = _loaded[key] = load(source, *options)
    return found


class _OnDemand(Mapping[str, Reward]):
    """Rewards that load when they are first looked up."""

    def __init__(self, makers: Mapping[str, Callable[[], Reward]]) -> None:
        self._makers = {name: cache(maker) for name, maker in makers.items()}

    def __getitem__(self, name: str) -> Reward:
        return self._makers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


class Bench:
    """What the workbench's settings can open: the runs in `output_dir`, and what they name."""

    def __init__(self, settings: Workbench) -> None:
        self.settings, self.folder = settings, settings.output_dir
        self.runs = {name: found for name in _OFFERED if (found := finished(self.folder / name))}
        self._plain: PPO = resolve("ppo", {"profile": settings.profile})
        self._held: list[Any] = []
        relabelled = self.folder / "relabel" / "relabelled.jsonl"
        stored = (self.runs.get(name) for name in (*self._trained(Policy), "relabel"))
        desk = next((run["settings"].get("desk", "messages") for run in stored if run), "cases")
        own = relabelled if "relabel" in self.runs else desk_pairs(desk)
        self.pairs: Path | str | list[Row] = settings.data or own
        self.example: Row = (
            self.pairs[0] if isinstance(self.pairs, list) else next(read_rows(self.pairs, "pairs"))
        )
        self.rewards: Mapping[str, Reward] = _OnDemand(self._reward_makers())
        # A prompt without a note is judged as the desk's messages are.
        desk = "cases" if note_of(self.example["prompt"]) else "messages"
        task = task_for(self._plain.model_copy(update={"desk": desk, "data": None}))
        self.gold: Mapping[str, Reward] = _OnDemand(
            {name: lambda name=name: task.opinions[name] for name in ("warmth", "relevance")}  # type: ignore[misc]
        )

    def summary(self) -> list[Row]:
        """A row for each lesson, which says whether it has a finished run."""

        def state(name: str) -> str:
            if name not in self.runs:
                return f"no finished run: use `rlhf-nb run {name}`, or its notebook"
            stale = " and ".join(stale_inputs(self.folder / name))
            return f"finished, but {stale} has changed since" if stale else "finished"

        return [{"lesson": n, "adds": x.offers, "state": state(n)} for n, x in _OFFERED.items()]

    def players(self, lesson: str | None = None) -> dict[str, Any]:
        """The arguments of `playground`: for one lesson, or else for the desk's and `model`.

        Lesson 05 has a task of its own, so it is opened only if named, or if there is nothing else.
        """
        model = self.settings.model
        lessons = [lesson] if lesson else self._trained(Policy)
        if not (lessons or model):
            lessons = self._trained(Generating)[:1]
        starts = {name.upper(): self._start(name) for name in lessons}
        policies = {}
        for name in lessons:
            for label, policy in self._policies(name).items():
                policies[label], starts[label] = policy, starts[name.upper()]
        if model and not lesson:
            named = self._open(LanguageModel.load, model, Loading(self.settings.precision))
            starts[Path(model).name] = named
            policies |= {Path(model).name: named} if lessons else {}
        if not starts:
            raise InputError("There is no language model to open. Set model, or run lesson 03.")
        start, row = next(iter(starts.values())), self._question(lessons[0] if lessons else None)
        s = self._settings(lessons[0]) if lessons else self._plain
        guessing = isinstance(s, OAIF) and not s.data
        return {
            "start": start,
            "sampling": sampling_for(s, start),
            "reward": instruction_similarity(self._open(Embedder, s.embedder))
            if guessing
            else self.rewards[next(iter(self.rewards))],
            "prompt": row["prompt"],
            "row": row,
            "policies": policies,
            "guide": self._guide() if "vas" in lessons else None,
            "starts": starts,
        }

    @property
    def has_players(self) -> bool:
        return bool(self.settings.model or self._trained(Generating))

    def steering(self) -> dict[str, Any]:
        """The arguments of `vas_microscope`."""
        base, guide = self._start("vas"), self._guide()
        return {
            "base": base,
            "guide": guide,
            "names": value_labels(guide),
            "sampling": sampling_for(self._settings("vas"), base),
            "prompt": self._question("vas")["prompt"],
        }

    def _trained(self, kind: type[Generating]) -> list[str]:
        """The finished lessons whose settings are of this kind."""
        return [name for name in self.runs if issubclass(LESSONS[name].settings, kind)]

    def _open(self, load: Callable[..., Any], source: str | Path, *options: Hashable) -> Any:
        self._held.append(_once(load, source, *options))
        return self._held[-1]

    def _settings(self, lesson: str) -> Any:
        """A run's settings, unchecked: the files that they name may be gone by now."""
        if lesson not in self.runs:
            raise InputError(f"There is no finished run of {lesson} in {self.folder}.")
        saved = self.runs[lesson]["settings"] | {"precision": self.settings.precision}
        return LESSONS[lesson].settings.model_construct(**saved)

    def _reward_makers(self) -> dict[str, Callable[[], Reward]]:
        """The user's own first. A function that only a run's settings name is never executed."""
        s, makers = self.settings, dict[str, Callable[[], Reward]]()
        if s.reward and re.search(r"\.py:\w+$", s.reward):
            makers[Path(s.reward).name] = partial(load_function, s.reward)
        elif s.reward and "evaluator" not in self.runs:
            raise InputError("A rubric needs lesson 01's evaluator: `rlhf-nb run evaluator`.")
        elif s.reward:
            makers[Path(s.reward).name] = partial(self._rubric, Rubric.read(s.reward))
        if s.reward_model:
            makers[Path(s.reward_model).name] = partial(self._classifier, s.reward_model)
        for lesson, run in self.runs.items():
            own, given = self.folder / lesson / "reward_model", run["settings"].get("reward_model")
            if source := own if own.is_dir() else given:
                name = "reward model" if lesson == "relabel" else f"{lesson}'s reward model"
                template = run["settings"].get("reward_template")
                makers.setdefault(name, partial(self._classifier, source, template))
        if "evaluator" in self.runs:
            rubric = Rubric.read(data_file("support_desk.rubric"))
            makers.setdefault("rubric", partial(self._rubric, rubric))
        embedder = self._plain.embedder
        makers.setdefault("similarity", lambda: relevance(self._open(Embedder, embedder)))
        return makers

    def _classifier(self, source: str | Path, template: str | None = None) -> Reward:
        options = Loading(self.settings.precision)
        return classifier_reward(self._open(Classifier.load, source, options, template))

    def _rubric(self, rubric: Rubric) -> Reward:
        s = self._settings("evaluator")
        options = replace(evaluator_loading(s, s.quantise), trust_remote_code=False)
        adapter = self.folder / "evaluator" / "adapter"
        return RubricReward(self._open(LanguageModel.load, adapter, options), rubric)

    def _loading(self, lesson: str) -> Loading:
        return loading(self._settings(lesson), template="auto", activation_checkpointing=False)

    def _start(self, lesson: str) -> LanguageModel:
        s, folder, options = self._settings(lesson), self.folder / lesson, self._loading(lesson)
        if (folder / "warm_start").is_dir():
            return self._open(LanguageModel.load, folder / "warm_start", options)
        template = AutoTokenizer.from_pretrained(folder / str(LESSONS[lesson].result)).chat_template
        return self._open(LanguageModel.load, s.model, replace(options, template=template))

    def _policies(self, lesson: str) -> dict[str, LanguageModel]:
        """From their last checkpoints if there are any, so that they share the start's trunk."""
        s = self._settings(lesson)
        start, folder, found = self._start(lesson), self.folder / lesson, {}
        for stage, label in LESSONS[lesson].policies.items():
            if saved := checkpoints(folder / "checkpoints" / stage):
                found[label] = policy = trainable(start, s)
                trained = ActorCritic(policy, start) if isinstance(s, PPO) else policy
                load_weights(trained, saved[max(saved)])
            elif stage == LESSONS[lesson].stage:
                result = folder / str(LESSONS[lesson].result)
                found[label] = self._open(LanguageModel.load, result, self._loading(lesson))
        return found

    def _guide(self) -> Guide:
        strengths, options = self.runs["vas"]["strengths"], self._loading("vas")
        names = ["value_model", "relevance_model"][: len(strengths)]
        models = [self._open(ValueModel.load, self.folder / "vas" / n, options) for n in names]
        return Guide(models, strengths, self._settings("vas").candidates)

    def _question(self, lesson: str | None) -> Row:
        """A row that the lesson did not train on."""
        if lesson is None:
            return self.example
        if (s := self._settings(lesson)).data:
            prompt = next(read_jsonl(self.folder / lesson / "heldout.jsonl"))["prompt"]
            return self.example | {"prompt": prompt}
        own = s.model_copy(update={"eval_data": None, "eval_split": None})
        return task_for(own).splits.heldout[0]
