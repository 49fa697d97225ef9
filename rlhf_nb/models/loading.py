"""Reading and writing transformers models and PEFT adapters."""

import json
import os
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peft import PeftModel
from safetensors import SafetensorError

from rlhf_nb.errors import InputError, explained
from rlhf_nb.files import read_json
from rlhf_nb.models.adapters import load_lora, lora_layers
from rlhf_nb.models.download import fetch
from rlhf_nb.models.hardware import (
    choose_hardware,
    precision_for,
    store_by_columns,
    usable_quantisation,
)
from rlhf_nb.models.text import Codec

_BASE_FILE = "base_model.json"  # beside an adapter: where its base lies, relative to it


@dataclass(frozen=True)
class Loading:
    """How to load a model. The fields are the settings of the same names."""

    precision: str = "auto"
    quantise: str = "none"
    template: str = "auto"
    max_length: int = 1024
    attention: str | None = None
    activation_checkpointing: bool = False
    trust_remote_code: bool = False


def adapter_base(folder: Path) -> str | None:
    """The model that the adapter in `folder` was trained on; None if it holds no adapter."""
    if relative := read_json(folder / _BASE_FILE).get("path"):
        if (folder / relative).is_dir():  # so that a run can be moved
            return str((folder / relative).resolve())
    return read_json(folder / "adapter_config.json").get("base_model_name_or_path")


def locate(name: str, loading: Loading) -> Path:
    """The model's folder. One too large to load in this way is refused before its download."""
    plain = torch.finfo(choose_hardware(loading.precision).dtype).bits
    bits = {"none": plain, "int8": 8}.get(loading.quantise, 4)
    return fetch(name, bits=bits)


def unreadable(name: str | Path) -> AbstractContextManager[None]:
    """Report whatever goes wrong in reading a model's files under the model's name."""
    kinds = OSError, ValueError, ImportError, RuntimeError, SafetensorError
    return explained(f"{name} cannot be loaded as a model", *kinds)


def load_transformer(
    name: str, loading: Loading, auto: Any = None, **config: Any
) -> tuple[Any, Codec, torch.dtype, str]:
    """A frozen model, its codec, its precision and its source. `config` overrides its config.

    An adapter is merged into its base, unless the base is quantised.
    """
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    loading = replace(loading, quantise=usable_quantisation(loading.quantise))
    folder = locate(name, loading)
    with unreadable(name):
        model, tokenizer, dtype = _read(folder, loading, auto, config)
    if model.missing_weights and auto is not hf.AutoModelForSequenceClassification:
        raise InputError(f"{name} is no language model: it lacks {model.missing_weights[0]}.")
    if loading.activation_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # or gradients would run through a frozen trunk
    for module in model.modules():
        # On some CPUs bitsandbytes repacks 4-bit weights for a kernel that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    context = getattr(model.config, "max_position_embeddings", None) or loading.max_length
    codec = Codec(tokenizer, loading.template, min(loading.max_length, context))
    source = str(folder.resolve()) if Path(name).is_dir() else name
    store_by_columns(model.requires_grad_(False))
    return model, codec, dtype, source


def _read(
    folder: Path, loading: Loading, auto: Any, config: dict[str, Any]
) -> tuple[Any, Any, torch.dtype]:
    """A folder's model, tokenizer and precision. `missing_weights` names those that it lacked."""
    trust = {"trust_remote_code": loading.trust_remote_code}
    if base := adapter_base(folder):
        model, tokenizer, dtype = _read(locate(base, loading), loading, auto, config)
        if (folder / "tokenizer_config.json").is_file():
            tokenizer = hf.AutoTokenizer.from_pretrained(folder, **trust)
        return load_lora(model, folder, merge=loading.quantise == "none"), tokenizer, dtype
    settings = hf.AutoConfig.from_pretrained(folder, **trust, **config)
    if loading.activation_checkpointing:  # its blocks count as training, and some hold dropout
        rates = [k for k, v in vars(settings).items() if "drop" in k and isinstance(v, float)]
        settings.update(dict.fromkeys(rates, 0.0))
    usual = hf.AutoModelForSeq2SeqLM if settings.is_encoder_decoder else hf.AutoModelForCausalLM
    scores = auto is hf.AutoModelForSequenceClassification
    dtype = precision_for(settings, loading.precision, scores=scores)
    spread = torch.cuda.device_count() > 1 and "LOCAL_RANK" not in os.environ
    model, report = (auto or usual).from_pretrained(
        folder,
        config=settings,
        dtype=dtype,
        device_map="auto" if spread else {"": choose_hardware().device},
        quantization_config=_quantisation(loading.quantise, dtype),
        attn_implementation=loading.attention,
        output_loading_info=True,
        **trust,
    )
    model.missing_weights = sorted(report["missing_keys"])
    return model, hf.AutoTokenizer.from_pretrained(folder, **trust), dtype


def _quantisation(quantise: str, dtype: torch.dtype) -> Any:
    if quantise == "none":
        return None
    if quantise == "int8":
        return hf.BitsAndBytesConfig(load_in_8bit=True)
    return hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quantise,
        bnb_4bit_use_double_quant=quantise == "nf4",
        bnb_4bit_compute_dtype=dtype,
    )


def save_transformer(model: Any, codec: Codec, source: str, folder: Path) -> None:
    """Write what plain transformers or PEFT can load. `source` is the base of an adapter."""
    adapter = isinstance(model, PeftModel)
    if not adapter and lora_layers(model):
        raise InputError(f"{source} cannot be merged into quantised weights. Set quantise to none.")
    folder.mkdir(parents=True, exist_ok=True)
    codec.tokenizer.save_pretrained(folder)
    if not adapter:
        model.save_pretrained(folder)
        return
    base = Path(source)
    if source.startswith("tiny:"):  # on no hub, so the adapter takes a copy along
        source = str(fetch(source))  # PEFT needs a name that outlives a rename of `folder`
        base = shutil.copytree(source, folder.resolve() / "base", dirs_exist_ok=True)
    model.peft_config["default"].base_model_name_or_path = source
    model.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty form
    if base.is_dir() and base.drive == folder.resolve().drive:
        path = Path(os.path.relpath(base, folder.resolve())).as_posix()
        (folder / _BASE_FILE).write_text(json.dumps({"format": 1, "path": path}), encoding="utf-8")
