"""Trainable copies of a frozen model.

A copy shares every weight that it does not train, so it costs little memory, and the original
stays exactly as it was: it is the reference, and the "before" of every comparison.
"""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear, LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from rlhf_nb.errors import InputError, explained
from rlhf_nb.models.fast.products import MERGED

# They read the weights of `out_proj` and `dt_proj` directly, and would bypass an adapter there.
_FUSED = {"mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"}


def share_weights(model: nn.Module, own: Sequence[nn.Module] = ()) -> Any:
    """A copy of the model's structure, whose `own` modules get trainable float32 weights."""
    if any(weight.requires_grad for weight in model.parameters()):
        raise InputError("This model is itself being trained. Save it, and start from its folder.")
    shared: dict[int, object] = {id(t): t for t in (*model.parameters(), *model.buffers())}
    for module in model.modules():
        # bitsandbytes keeps a weight's scales here. For int8 it moves them here on first use.
        for scales in (vars(module).get("state"), vars(module).get("quant_state")):
            shared[id(scales)] = scales
    for weight in (weight for module in own for weight in module.parameters()):
        if not weight.is_floating_point():
            raise InputError("Quantised weights train only through LoRA: set lora_rank above 0.")
        # By rows, as the optimiser wants them, so that a reopened checkpoint rounds the same way.
        shared[id(weight)] = nn.Parameter(weight.detach().to(torch.float32, copy=True).contiguous())
    return copy.deepcopy(model, shared)


def add_lora(
    model: Any, rank: int, alpha: float, targets: Sequence[str], seed: int, task: str | None = None
) -> Any:
    """A copy with a new LoRA adapter, which at first changes nothing.

    `targets` names linear layers; `all-linear` is every one but the output head.
    """
    model = share_weights(model)
    # What the checkpoint lacked, such as a reward head and its pooler, trains and is saved whole.
    new = sorted({name.rpartition(".")[0] for name in getattr(model, "missing_weights", [])})
    linear = {
        name.rpartition(".")[2]: module
        for path, module in model.named_modules()
        for name in [path.removesuffix(".base_layer")]
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        if ".lora_" not in name and name not in new
    }
    names = set(targets) - {"all-linear"}
    if unknown := names - set(linear):
        raise InputError(
            f"lora_targets names {', '.join(sorted(unknown))}, but the linear layers of this model "
            f"are {', '.join(sorted(linear))}. Use those, or all-linear."
        )
    if "all-linear" in targets:
        head = model.get_output_embeddings()
        heads = {"score", "classifier"}
        heads |= {name for name, module in model.named_children() if module is head}
        if model.config.model_type in _FUSED:
            heads |= {"out_proj", "dt_proj"}
        names |= set(linear) - heads
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=sorted(names),
        modules_to_save=new or None,
        task_type=task or ("SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"),
    )
    refusal = explained(f"{model.config.model_type} cannot take this adapter", ValueError)
    with torch.random.fork_rng(devices=[]), _quietly(), refusal:
        torch.manual_seed(seed)
        model = get_peft_model(model, config)
    _use_every_adapter(model)
    return model


def load_lora(model: Any, folder: Path, *, merge: bool, shortened: bool = False) -> Any:
    """The model with a saved adapter built in.

    Merging into quantised weights would round the adapter away, so there it stays beside them.
    A `shortened` model lacks its later blocks, so the adapter has weights to spare.
    """
    name = f"saved{max((len(layer.lora_A) for layer in lora_layers(model)), default=0)}"
    with torch.random.fork_rng(devices=[]), _quietly():
        if shortened:
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")
        wrapped = PeftModel.from_pretrained(model, str(folder), adapter_name=name)
        if wrapped.peft_config[name].is_prompt_learning:
            raise InputError(f"{folder} is a learnt prompt, and has no weights to merge. Use LoRA.")
        model = _merged(wrapped) if merge else wrapped.get_base_model()
    vars(model).pop("peft_config", None)  # so that a new adapter is saved without this one
    _use_every_adapter(model)
    return model


def _merged(wrapped: Any) -> Any:
    """Where an adapter changes the output head or the embeddings, merging must spare the other."""
    head, table = wrapped.get_output_embeddings(), wrapped.get_input_embeddings()
    adapted = isinstance(head, BaseTunerLayer) or isinstance(table, BaseTunerLayer)
    if adapted and head is not None and head.weight is table.weight:
        plain = getattr(head, "base_layer", head)
        plain.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    for layer in (x for x in lora_layers(wrapped) if type(x) is Linear and x.weight.is_cpu):
        for name, down in layer.lora_A.items():
            up = layer.lora_B[name].weight.detach().float() * layer.scaling[name]
            MERGED[layer.weight] = down.weight.detach().float(), up
    model = wrapped.merge_and_unload(safe_merge=True)
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and head.weight is not table.weight:
        model.config.tie_word_embeddings = False
    return model


def lora_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


def _use_every_adapter(model: nn.Module) -> None:
    """PEFT switches older adapters off when it adds one. Only the new one, `default`, trains."""
    for layer in lora_layers(model):
        layer.set_adapter(list(layer.lora_A))
        for name, weight in layer.named_parameters():
            weight.requires_grad_(".default." in name)


@contextmanager
def _quietly() -> Iterator[None]:
    """PEFT warns of tied heads, stacked adapters and Conv1D layers, all of which are meant."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|a second time|fan_in_fan_out)")
        yield
