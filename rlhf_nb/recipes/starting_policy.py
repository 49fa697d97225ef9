"""The starting policy: a model as it comes, a shipped one, or one after a warm start."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlhf_nb import notices
from rlhf_nb.errors import InputError
from rlhf_nb.files import atomic, fingerprint, public_name, read_json, write_json
from rlhf_nb.methods import Optimiser
from rlhf_nb.methods.sft import sft
from rlhf_nb.models import LanguageModel
from rlhf_nb.models.loading import adapter_base, load_tokenizer
from rlhf_nb.models.saving import save_merged
from rlhf_nb.models.text import Codec
from rlhf_nb.recipes.building import check_room_to_train, loading, sampling_for
from rlhf_nb.recipes.generating import Generating
from rlhf_nb.recipes.run import LessonRun
from rlhf_nb.records import Row
from rlhf_nb.tasks.task import Task
from rlhf_nb.training import processes
from rlhf_nb.training.stage import seed_from

_RECIPE = {
    "model",
    "seed",
    "precision",
    "quantise",
    "max_length",
    "micro_batch_size",
    "warm_start_steps",
    "warm_start_batch_size",
    "warm_start_learning_rate",
}
# A prompt that ends by opening the assistant's turn already has its format, as published ones do.
_IF_FORMATTED = (
    "{% if messages | length == 1 and "
    "messages[0].content.rstrip().endswith(('Assistant:', '<Assistant>', '<Assistant>:')) %}"
)


def base_model(s: Generating, template: str = "auto", opening: str = "") -> LanguageModel:
    """`model` as it comes, frozen. The `template` setting outranks the lesson's choice.

    `opening` is written at the start of the assistant's turn.
    """
    template = template if s.template == "auto" else s.template
    model = LanguageModel.load(s.model, loading(s, template=template))
    tokenizer = model.codec.tokenizer
    if s.data and template in ("auto", "dialogue") and not model.codec.own_template:
        as_it_is = "{{ bos_token }}" * len(model.codec.start) + "{{ messages[0].content }}"
        tokenizer.chat_template = (
            _IF_FORMATTED + as_it_is + "{% else %}" + tokenizer.chat_template + "{% endif %}"
        )
    ending = "{% if add_generation_prompt %}{{ " + json.dumps(opening) + " }}{% endif %}"
    if opening and not tokenizer.chat_template.endswith(ending):
        tokenizer.chat_template += ending
    return model


def reference_for(run: LessonRun[Generating], task: Task) -> LanguageModel:
    """The frozen model that training starts from, and the reference that holds it back."""
    start = _starting_policy(run, task)
    run.samples_by(sampling_for(run.settings, start))
    run.trains_on(row["prompt"] for row in task.splits.train)
    return start


def _starting_policy(run: LessonRun[Generating], task: Task) -> LanguageModel:
    """`model` after a supervised warm start, saved as `warm_start/`.

    If that comes with the course, it is trained again only on request.
    """
    s, folder, rows = run.settings, run.folder / "warm_start", task.demonstrations
    (template, opening), shipped = task.prompt_format, task.shipped
    if shipped and s.warm_start is None:
        print(
            "The starting policy comes with the course. Set warm_start to True to train your own."
        )
        made = {"format": 1, "shipped": fingerprint(shipped), "precision": s.precision}
        # A run goes on from the start that it began with, even if the course has a newer one.
        if not run.write(lambda: run.resuming and folder.is_dir()):
            # PEFT cannot put a second adapter on one, so a LoRA policy needs its start merged.
            light = not s.adds_an_adapter
            keep = _copy if light and adapter_base(shipped) else _merge
            run.write(lambda: keep(s, shipped, folder, made, template))
        return LanguageModel.load(folder, loading(s, template="auto"))
    base = base_model(s, template, opening)
    if s.adds_an_adapter or hasattr(s, "top_blocks"):  # not where the start only draws replies
        check_room_to_train(base, s)  # now, and not after a long warm start
    if s.warm_start and not rows:
        raise InputError("warm_start needs data with written replies.")
    usual = bool(rows) and not (s.data and base.codec.own_template)
    if not (usual if s.warm_start is None else s.warm_start):
        print(f"No warm start: {public_name(s.model)} is the starting policy as it is.")
        return base
    if s.data:
        notices.note(
            f"{public_name(s.model)} is first fine-tuned on the data's answers, and `before` is "
            "measured after that. To start from it as it is, set warm_start to False."
        )
    recipe = s.model_dump(mode="json", include=_RECIPE) | {
        "format": 1,
        "template": base.codec.tokenizer.chat_template,
        **({"templated": True} if s.templated else {}),
        "rows": seed_from(rows, read_json(run.folder / "run.json")["used"].get("model")),
        "processes": processes.count(),
    }
    if not run.write(lambda: _reuse(folder, recipe)):
        adapter = _warm_start(run, base, rows, task.together)
        del base
        run.write(lambda: _merge(s, adapter, folder, recipe))
        run.write(lambda: shutil.rmtree(adapter))
    return LanguageModel.load(folder, loading(s, template="auto"))


def _reuse(folder: Path, recipe: dict[str, Any]) -> bool:
    """Keep this run's warm start, or copy a finished lesson's, if it was made in the same way."""
    if read_json(folder / "recipe.json") == recipe:
        return True
    for other in sorted(path.parent for path in folder.parents[1].glob("*/metrics.json")):
        if not other.suffix and read_json(other / "warm_start" / "recipe.json") == recipe:
            with atomic(folder) as draft:
                shutil.copytree(other / "warm_start", draft)
            print(f"Reusing the warm start of {other.name}, which was made in the same way.")
            return True
    return False


def _warm_start(
    run: LessonRun[Generating], base: LanguageModel, rows: Sequence[Row], together: int
) -> Path:
    s = run.settings
    model = base.with_lora(rank=16, alpha=16, seed=s.seed)
    optimiser = Optimiser(
        model, s.warm_start_learning_rate, max_grad_norm=1.0, micro_batch_size=s.micro_batch_size
    )
    stage = run.stage("warm_start", optimiser, s.warm_start_steps)
    batches = stage.batches(rows, s.warm_start_batch_size, together=together)
    stage.track(sft(model, batches, optimiser))
    return run.save(model, "warm_start_adapter", role="draft")


def _merge(
    s: Generating, adapter: Path, folder: Path, recipe: dict[str, Any], template: str = "auto"
) -> None:
    with atomic(folder) as draft:
        options = loading(s, quantise="none", template=template, merging=True)
        merged = LanguageModel.load(adapter, options)
        save_merged(merged.model, merged.codec, draft)
        write_json(draft / "recipe.json", recipe)


def _copy(
    s: Generating, adapter: Path, folder: Path, recipe: dict[str, Any], template: str
) -> None:
    with atomic(folder) as draft:
        shutil.copytree(adapter, draft)
        Codec(load_tokenizer(str(adapter), loading(s)), template).tokenizer.save_pretrained(draft)
        write_json(draft / "recipe.json", recipe)
