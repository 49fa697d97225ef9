"""Trainable copies of a frozen model.

A copy shares every weight that it does not train, so it costs little memory, and the original
stays exactly as it was: it is the reference, and the "before" of every comparison.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from rlhf_nb.errors import InputError


def share_weights(model: nn.Module, own: Sequence[nn.Module] = ()) -> Any:
    """A copy of the model's structure, with trainable float32 weights of its `own` in some modules."""
    shared: dict[int, object] = {id(t): t for t in (*model.parameters(), *model.buffers())}
    for weight in (weight for module in own for weight in module.parameters()):
        if not weight.is_floating_point():
            raise InputError("Quantised weights train only through LoRA: set lora_rank above 0.")
        shared[id(weight)] = nn.Parameter(weight.detach().to(torch.float32, copy=True))
    return copy.deepcopy(model, shared)


def add_lora(
    model: Any, rank: int, alpha: float, targets: Sequence[str], seed: int, task: str | None = None
) -> Any:
    """A copy with a new LoRA adapter, which at first changes nothing.

    `targets` names linear layers; `all-linear` is every one but the output head.
    """
    model = share_weights(model)
    head = model.get_output_embeddings() or getattr(model, "score", None)
    linear = {
        name.rpartition(".")[2]: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    }
    names = set(targets) - {"all-linear"}
    if unknown := names - set(linear):
        raise InputError(
            f"lora_targets names {', '.join(sorted(unknown))}, but the linear layers of this model "
            f"are {', '.join(sorted(linear))}. Use those, or all-linear."
        )
    if "all-linear" in targets:
        names |= {name for name, module in linear.items() if module is not head}
    task = task or ("SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM")
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=sorted(names), task_type=task)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return get_peft_model(model, config)
