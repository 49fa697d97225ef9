"""Reading transformers models and PEFT adapters."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers as hf
from peft import load_peft_weights
from safetensors import SafetensorError

from rlhf_nb.bases import adapter_base, model_hash
from rlhf_nb.errors import InputError, explained
from rlhf_nb.models.adapters import load_lora
from rlhf_nb.models.download import fetch
from rlhf_nb.models.fast.lean import keep_unpacked
from rlhf_nb.models.hardware import (
    choose_hardware,
    memory_of,
    precision_for,
    return_free_memory,
    store_by_columns,
    usable_quantisation,
)
from rlhf_nb.models.text import Codec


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
    template_options: Mapping[str, Any] | None = field(default=None, hash=False)
    templated: bool = False
    merging: bool = False  # not a setting: on the CPU and unquantised, to be saved whole


def locate(name: str, loading: Loading, *, scores: bool = False) -> Path:
    """The model's folder. One too large to load in this way is refused before its download."""

    def check(folder: Path, weights: int) -> None:
        if not (folder / "config.json").is_file():  # an adapter, whose base is checked in its turn
            return
        with unreadable(name):
            trust = loading.trust_remote_code
            config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        needed, bits = memory_needed(config, weights, loading, scores=scores)
        if needed > (held := memory_of(device := _device(loading))):
            raise InputError(
                f"{name} has about {weights / 1e9:.1f} billion weights and needs at least "
                f"{needed / 2**30:.0f} GB at {bits} bits each; on {device.type}, this machine has "
                f"{held / 2**30:.0f} GB. No weights were downloaded. Set quantise to nf4, choose a "
                "smaller model, or use the laptop profile."
            )

    return fetch(name, check=check)


def memory_needed(config: Any, weights: int, loading: Loading, *, scores: bool) -> tuple[int, int]:
    """The bytes that it takes to run a frozen model, and the bits of most of its weights."""
    scores = scores or "Classification" in str(config.architectures)
    plain = torch.finfo(precision_for(config, loading.precision, scores=scores)).bits
    bits, text = {"none": plain, "int8": 8}.get(loading.quantise, 4), config.get_text_config()
    # The embeddings and the output head are never quantised.
    tables = 1 if scores or getattr(config, "tie_word_embeddings", True) else 2
    whole = min(weights, tables * getattr(text, "vocab_size", 0) * getattr(text, "hidden_size", 0))
    size = (whole * plain + (weights - whole) * bits) / 8
    return int(1.2 * size), bits  # a fifth more, for activations


def _device(loading: Loading) -> torch.device:
    return torch.device("cpu") if loading.merging else choose_hardware().device


def load_tokenizer(name: str, loading: Loading) -> Any:
    """The model's tokenizer alone. An adapter may rely on its base's."""
    folder = locate(name, loading)
    if not (folder / "tokenizer_config.json").is_file() and (base := adapter_base(folder)):
        return load_tokenizer(base, loading)
    with unreadable(name):
        return hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=loading.trust_remote_code)


def keep_blocks(config: Any, count: int) -> None:
    """Make a config that of its text model's first blocks."""
    text = config.get_text_config()
    for name, value in list(vars(text).items()):
        if "layer" in name and isinstance(value, list) and len(value) == text.num_hidden_layers:
            setattr(text, name, value[:count])  # such as `layer_types`
    if text.num_hidden_layers != count:
        text.num_hidden_layers = count


def unreadable(name: str | Path) -> AbstractContextManager[None]:
    """Report whatever goes wrong in reading a model's files under the model's name."""
    kinds = OSError, ValueError, ImportError, RuntimeError, SafetensorError, UnpicklingError
    return explained(f"{name} cannot be loaded as a model", *kinds)


def load_transformer(
    name: str, loading: Loading, auto: Any = None, **config: Any
) -> tuple[Any, Codec, torch.dtype, str]:
    """A frozen model, its codec, its precision and its source.

    `config` overrides its config, and `blocks` among it keeps only the first ones.
    An adapter is merged into its base, unless the base is quantised.
    """
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    asked = loading.quantise
    loading = replace(loading, quantise=usable_quantisation(loading.quantise))
    scores = auto is hf.AutoModelForSequenceClassification
    folder = locate(name, loading, scores=scores)
    return_free_memory()
    with unreadable(name):
        model, dtype = _read(folder, loading, auto, config)
    if model.missing_weights and not scores:
        raise InputError(f"{name} is no language model: it lacks {model.missing_weights[0]}.")
    if loading.activation_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # or gradients would run through a frozen trunk
    for module in model.modules():
        # On some CPUs bitsandbytes repacks 4-bit weights for a kernel that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    tokenizer, text = load_tokenizer(str(folder), loading), model.config.get_text_config()
    limit = min(loading.max_length, getattr(text, "max_position_embeddings", None) or 10**9)
    if scores and tokenizer.sep_token:  # RoBERTa has two positions that it cannot use
        limit = min(limit, tokenizer.model_max_length)
    codec = Codec(tokenizer, loading.template, limit, loading.template_options, loading.templated)
    source = str(folder.resolve()) if Path(name).is_dir() else name.partition("@")[0]
    # For its adapters to record. Taken now, since the folder may be replaced while they train.
    local = Path(name).is_dir() or name.startswith("tiny:")
    model.origin = {"hash": model_hash(folder)} if local else {"revision": folder.name}
    model.quantise = asked
    store_by_columns(model.requires_grad_(False))
    if (asked, loading.quantise, model.device.type, dtype) == ("auto", "nf4", "cpu", torch.float32):
        keep_unpacked(model)  # `nf4` by name asks for the memory to be saved
    return model, codec, dtype, source


def _read(
    folder: Path, loading: Loading, auto: Any, config: dict[str, Any]
) -> tuple[Any, torch.dtype]:
    """A folder's model and precision. `missing_weights` names those that it lacked."""
    trust = {"trust_remote_code": loading.trust_remote_code}
    scores = auto is hf.AutoModelForSequenceClassification
    if base := adapter_base(folder):
        model, dtype = _read(locate(base, loading, scores=scores), loading, auto, config)
        _fit_vocabulary(model, folder, base, loading)
        merge = not getattr(model, "is_quantized", False)
        return load_lora(model, folder, merge=merge, shortened=bool(config.get("blocks"))), dtype
    overrides = {name: value for name, value in config.items() if name != "blocks"}
    settings = hf.AutoConfig.from_pretrained(folder, **trust, **overrides)
    in_half = settings.dtype in (torch.bfloat16, torch.float16)
    if config.get("blocks") and not settings.is_encoder_decoder:
        keep_blocks(settings, config["blocks"])
    if loading.activation_checkpointing:  # its blocks count as training, and some hold dropout
        rates = [k for k, v in vars(settings).items() if "drop" in k and isinstance(v, float)]
        settings.update(dict.fromkeys(rates, 0.0))
    usual = hf.AutoModelForSeq2SeqLM if settings.is_encoder_decoder else hf.AutoModelForCausalLM
    if type(settings) not in usual._model_mapping:
        seeing = hf.AutoModelForImageTextToText
        usual = seeing if type(settings) in seeing._model_mapping else usual
    dtype = precision_for(settings, loading.precision, scores=scores)
    device = _device(loading)
    spread = device.type == "cuda" and torch.cuda.device_count() > 1
    model, report = (auto or usual).from_pretrained(
        folder,
        config=settings,
        dtype=dtype,
        device_map="auto" if spread and "LOCAL_RANK" not in os.environ else {"": device},
        quantization_config=_quantisation(loading.quantise, dtype),
        attn_implementation=loading.attention,
        output_loading_info=True,
        **trust,
    )
    if loading.merging and getattr(model, "is_quantized", False):  # it was stored so
        model = model.dequantize().to(dtype)
    model.missing_weights, model.stored_in_half = sorted(report["missing_keys"]), in_half
    return model, dtype


def _fit_vocabulary(model: Any, adapter: Path, base: str, loading: Loading) -> None:
    """Resize the embeddings to those that the adapter holds, or else to the tokens it added."""
    table = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is table)
    whole = re.compile(rf"\.{re.escape(path)}(\.base_layer)?\.weight$")
    weights = load_peft_weights(str(adapter), "cpu")
    sizes = [len(w) for key, w in weights.items() if whole.search(key)]
    if not sizes and (adapter / "tokenizer_config.json").is_file():
        tokens = len(load_tokenizer(str(adapter), loading))
        # Some bases come with a token or two more than they have rows.
        if tokens > len(table.weight) and tokens > len(load_tokenizer(base, loading)):
            sizes = [tokens]
    if sizes and sizes[0] != len(table.weight):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model.resize_token_embeddings(sizes[0])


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
