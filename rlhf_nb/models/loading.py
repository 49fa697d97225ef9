"""Reading and writing transformers models and PEFT adapters."""

import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peft import PeftModel

from rlhf_nb.errors import InputError
from rlhf_nb.models.download import fetch
from rlhf_nb.models.hardware import choose_hardware, usable_quantisation
from rlhf_nb.models.text import Codec
from rlhf_nb.runs.checkpoints import read_json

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


def load_transformer(
    name: str, loading: Loading, auto: Any = None, **config: Any
) -> tuple[Any, Codec, torch.dtype, str]:
    """A frozen model, its codec, its precision and its source. `config` overrides its config.

    An adapter is merged into its base, unless the base is quantised.
    """
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    hardware = choose_hardware(loading.precision)
    loading = replace(loading, quantise=usable_quantisation(loading.quantise))
    bits = {"nf4": 4, "fp4": 4, "int8": 8}.get(loading.quantise, torch.finfo(hardware.dtype).bits)
    folder = fetch(name, bits=bits)
    trust = {"trust_remote_code": loading.trust_remote_code}
    if base := adapter_base(folder):
        model, codec, _, _ = load_transformer(base, loading, auto, **config)
        model = PeftModel.from_pretrained(model, str(folder))
        model = model.merge_and_unload(safe_merge=True) if bits > 8 else model.get_base_model()
        tokenizer = codec.tokenizer
        if (folder / "tokenizer_config.json").is_file():
            tokenizer = hf.AutoTokenizer.from_pretrained(folder, **trust)
    else:
        try:
            settings = hf.AutoConfig.from_pretrained(folder, **trust, **config)
            seq2seq = settings.is_encoder_decoder
            auto = auto or (hf.AutoModelForSeq2SeqLM if seq2seq else hf.AutoModelForCausalLM)
            spread = torch.cuda.device_count() > 1 and "LOCAL_RANK" not in os.environ
            model, report = auto.from_pretrained(
                folder,
                config=settings,
                dtype=hardware.dtype,
                device_map="auto" if spread else {"": hardware.device},
                quantization_config=_quantisation(loading.quantise, hardware.dtype),
                attn_implementation=loading.attention,
                output_loading_info=True,
                **trust,
            )
            tokenizer = hf.AutoTokenizer.from_pretrained(folder, **trust)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"{name} cannot be loaded as a model: {error}") from error
        model.missing_weights = sorted(report["missing_keys"])
        if model.missing_weights and auto is not hf.AutoModelForSequenceClassification:
            raise InputError(f"{name} is no language model: it lacks {model.missing_weights[0]}.")
    if loading.activation_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    context = getattr(model.config, "max_position_embeddings", None) or loading.max_length
    codec = Codec(tokenizer, loading.template, min(loading.max_length, context))
    source = str(folder.resolve()) if Path(name).is_dir() else name
    return model.requires_grad_(False), codec, hardware.dtype, source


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
    folder.mkdir(parents=True, exist_ok=True)
    codec.tokenizer.save_pretrained(folder)
    if not isinstance(model, PeftModel):
        model.save_pretrained(folder)
        return
    if source.startswith("tiny:"):  # on no hub, so the adapter takes it along
        source = str(shutil.copytree(fetch(source), folder / "base", dirs_exist_ok=True).resolve())
    model.peft_config["default"].base_model_name_or_path = source
    model.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty form
    if Path(source).is_dir() and Path(source).drive == folder.resolve().drive:
        path = Path(os.path.relpath(source, folder.resolve())).as_posix()
        (folder / _BASE_FILE).write_text(json.dumps({"format": 1, "path": path}), encoding="utf-8")
