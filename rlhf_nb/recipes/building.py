"""From settings to the objects that every lesson builds."""

import inspect
import math
from typing import Any

import torch

from rlhf_nb import notices
from rlhf_nb.errors import InputError
from rlhf_nb.methods import Optimiser
from rlhf_nb.models import LanguageModel, Loading, Sampling
from rlhf_nb.models.hardware import Hardware, choose_hardware, memory_of
from rlhf_nb.recipes.generating import Generating
from rlhf_nb.settings import Settings, Training
from rlhf_nb.training import processes


def from_settings(kind: Any, s: Settings, *first: Any, **given: Any) -> Any:
    """Call `kind` with every setting that has the name of one of its arguments."""
    names = list(inspect.signature(kind).parameters)[len(first) :]
    fields = type(s).model_fields
    return kind(*first, **{name: getattr(s, name) for name in names if name in fields} | given)


def loading(settings: Settings, **given: Any) -> Loading:
    return from_settings(Loading, settings, **given)


def optimiser_for(model: torch.nn.Module, settings: Settings, **given: Any) -> Optimiser:
    return from_settings(Optimiser, settings, model, **given)


def steps_for(settings: Training, rows: int) -> int:
    """`steps` if it is set, else enough batches for `passes` over this many rows."""
    s = settings
    each = s.batch_size * processes.count()
    steps = s.steps or math.ceil(s.passes * rows / each)
    if s.data:
        limit = f", unless its budget of {s.minutes:g} minutes ends first" if s.minutes else ""
        share = f"{steps * each / rows:.0%} of the {rows:,} training rows"
        notices.note(f"Training takes {steps} steps of {each}, which is {share}{limit}.")
    return steps


def trainable(start: LanguageModel, s: Training) -> LanguageModel:
    """A fresh copy to train: a LoRA adapter or, at rank 0, the top blocks (in some, all)."""
    if s.lora_rank:
        return start.with_lora(**lora_options(s))
    check_room_to_train(start, s)
    return start.with_top_blocks(getattr(s, "top_blocks", len(start.blocks)))


def check_room_to_train(start: LanguageModel, s: Training) -> None:
    """Refuse to train whole blocks that cannot fit beside the frozen model. An adapter is small."""
    if s.lora_rank:
        return
    blocks = start.blocks[-getattr(s, "top_blocks", len(start.blocks)) :]
    trained = sum(weight.numel() for block in blocks for weight in block.parameters())
    each = 10 if "8bit" in s.optimiser else 16  # bytes: a copy, its gradient and Adam's two moments
    frozen = sum(weight.nbytes for weight in start.parameters())
    needed = 1.2 * (frozen + each * trained)  # a fifth more, for activations
    if needed > (held := memory_of(start.device)):
        raise InputError(
            f"Training {trained / 1e6:,.0f} million weights needs about {needed / 2**30:.1f} GB; "
            f"on {start.device.type}, this machine has {held / 2**30:.1f} GB. Set lora_rank to 16, "
            "or choose a smaller model."
        )


def sampling_for(s: Generating, model: LanguageModel) -> Sampling:
    """The sampling settings. By default a reply stops where its template's turn would end."""
    stop = tuple(model.codec.stops if s.stop is None else s.stop)
    return from_settings(Sampling, s, stop=stop, batch_size=s.sample_batch_size, trim=s.trims)


def prepare_hardware(precision: str) -> Hardware:
    """Choose the device and precision. Call it before any tensor work, so that all threads obey."""
    # Gradients of unlikely tokens fall below 1e-38, where a CPU multiplies many times slower.
    # Rounding them to 0 affects the whole process, so lessons do it and the library does not.
    torch.set_flush_denormal(True)
    torch.set_printoptions(precision=2, sci_mode=False, linewidth=150, threshold=200)
    return choose_hardware(precision)


def lora_options(s: Training) -> dict[str, Any]:
    return {"rank": s.lora_rank, "alpha": s.lora_alpha, "targets": s.lora_targets, "seed": s.seed}
