"""Writing a trained model so that plain transformers can run it."""

from pathlib import Path

from rlhf_nb.errors import InputError
from rlhf_nb.files import atomic
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.loading import Loading
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.storage.folder import finished


def export(run: Path, target: Path) -> None:
    """Merge a finished lesson's model, or a model folder in it, into `target`, in float32."""
    results = {name: lesson.result for name, lesson in LESSONS.items() if lesson.result}
    source = run / results.get(finished(run).get("lesson", ""), "")
    if (source / "value_model.json").is_file():
        raise InputError("VAS leaves the language model as it was, so there is nothing to merge.")
    if not any((source / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise InputError(
            f"{run} holds no trained model. Name the folder of a finished lesson "
            "that trains one, such as runs/laptop/ppo."
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is not empty. Choose a new folder.")
    kind = Classifier if (source / "reward_model.json").is_file() else LanguageModel
    model = kind.load(source, Loading(precision="float32", merging=True))
    with atomic(target.resolve()) as draft:
        model.save(draft)
