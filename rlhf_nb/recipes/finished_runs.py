"""Reopening a finished run's starting model, policies and guide."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from transformers import AutoTokenizer

from rlhf_nb.errors import InputError
from rlhf_nb.models import ActorCritic, Guide, LanguageModel, Loading, ValueModel
from rlhf_nb.recipes.building import loading, trainable
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.lessons.schema import PPO
from rlhf_nb.runs.storage.checkpoints import checkpoints, load_weights
from rlhf_nb.runs.storage.folder import fingerprint, finished

# Whatever is still held is found here, so running a cell again loads no second copy.
_loaded: "WeakValueDictionary[Hashable, Any]" = WeakValueDictionary()


def once(load: Callable[..., Any], source: str | Path, *options: Hashable) -> Any:
    """`load(source, *options)`, unless it is in memory. Folders are known by their content."""
    key = load, fingerprint(Path(source)) if Path(source).is_dir() else source, options
    found = _loaded.get(key)
    if found is None:
        found = _loaded[key] = load(source, *options)
    return found


class FinishedRun:
    """Its `settings` are unchecked: the files that they name may be gone by now."""

    def __init__(self, folder: Path, precision: str = "auto") -> None:
        self.folder, self.metrics = folder, finished(folder)
        if not self.metrics:
            raise InputError(f"There is no finished run of {folder.name} in {folder.parent}.")
        self.lesson = LESSONS[self.metrics["lesson"]]
        saved = self.metrics["settings"] | {"precision": precision}
        self.settings: Any = self.lesson.settings.model_construct(**saved)

    @property
    def _options(self) -> Loading:
        return loading(self.settings, template="auto", activation_checkpointing=False)

    @property
    def _result(self) -> Path:
        return self.folder / str(self.lesson.result)

    def start(self) -> LanguageModel:
        if (self.folder / "warm_start").is_dir():
            return once(LanguageModel.load, self.folder / "warm_start", self._options)
        template = AutoTokenizer.from_pretrained(self._result).chat_template
        return once(
            LanguageModel.load, self.settings.model, replace(self._options, template=template)
        )

    def policy(self, stage: str) -> LanguageModel | None:
        """From its last checkpoint if there is one, so that it shares the start's trunk."""
        if saved := checkpoints(self.folder / "checkpoints" / stage):
            policy = trainable(start := self.start(), self.settings)
            trained = ActorCritic(policy, start) if isinstance(self.settings, PPO) else policy
            load_weights(trained, saved[max(saved)])
            policy.name = f"{self.folder.name}/{stage}, step {max(saved)}"
            return policy
        main = stage == self.lesson.stage
        return once(LanguageModel.load, self._result, self._options) if main else None

    def guide(self) -> Guide:
        strengths = self.metrics["strengths"]
        names = ["value_model", "relevance_model"][: len(strengths)]
        models = [once(ValueModel.load, self.folder / name, self._options) for name in names]
        return Guide(models, strengths, self.settings.candidates)
