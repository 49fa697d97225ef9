"""Choosing a device, and a precision from what it does quickly."""

import ctypes
import functools
import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from rlhf_nb.errors import InputError
from rlhf_nb.training import processes

_SMALL = 1e9  # weights outside the embeddings


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    reason: str
    large_only: bool = False  # whether `dtype` is only for the models that need it to fit

    def __str__(self) -> str:
        threads = torch.get_num_threads()
        where = f"CPU, {threads} thread{'s' * (threads > 1)}"
        if self.device.type == "cuda":
            where = torch.cuda.get_device_name(self.device)
        where = "Apple GPU" if self.device.type == "mps" else where
        bits = str(self.dtype).removeprefix("torch.")
        if self.large_only and self.dtype != torch.float32:
            bits = f"float32, but {bits} for a language model of over 1B weights, Pythia apart"
        return f"{where}, {bits} ({self.reason})"


def choose_device() -> tuple[torch.device, str]:
    """The `device` setting's choice, and why a GPU was passed over, if one was."""
    wanted, passed_over = processes.DEVICE.wanted, ""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    candidates = [k for k in present if wanted == k or (wanted == "auto" and present[k])]
    for kind in candidates:
        problem = _problem(kind) if present[kind] else "this PyTorch sees none"
        if not problem:
            return _device(kind), ""
        passed_over = f"the {kind} GPU cannot be used: {problem}"
        if wanted == kind:
            raise InputError(f"device is {kind}, but {passed_over}. Set device to cpu.")
    return torch.device("cpu"), passed_over


def _device(kind: str) -> torch.device:
    if kind != "cuda":
        return torch.device(kind)
    # cuDNN's attention keeps a graph for each input shape, and packed passes keep making new ones.
    torch.backends.cuda.enable_cudnn_sdp(False)
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= gpus:
        raise InputError(f"Each process needs a GPU of its own, and this machine has {gpus}.")
    return torch.device("cuda", index)


def _problem(kind: str) -> str:
    if kind == "mps" and processes.count() > 1:
        return "it serves one process only"
    return _failure_on(_device(kind))


@functools.cache
def _failure_on(device: torch.device) -> str:
    """Try a little of what training does. A GPU that is too old for this build fails at once."""
    try:
        with torch.enable_grad():
            x = torch.ones(1, 1, 2, 8, device=device, requires_grad=True)
            torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
        torch.optim.AdamW([x], fused=True).step()
        x.sum().item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0]
    return ""


def choose_hardware(precision: str = "auto") -> Hardware:
    """A GPU if there is one that works, else the CPU; 16 bits only where the hardware has them.

    Emulated bfloat16 can be a hundred times slower than float32, so it is never chosen unasked.
    `precision_for` has the last word on each model.
    """
    if precision not in ("auto", "float32", "bfloat16", "float16"):
        raise InputError(f"precision is auto, float32, bfloat16 or float16, not {precision!r}.")
    device, passed_over = choose_device()
    aside = passed_over and f"; {passed_over}"
    if device.type == "mps":
        native, otherwise = False, torch.float32
    elif device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        otherwise = torch.float16
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
        otherwise = torch.float32
    if precision != "auto":
        slow = precision == "bfloat16" and not native
        reason = "as set" + "; emulated, so slow" * slow
        return Hardware(device, getattr(torch, precision), reason + aside)
    reason = f"the hardware has {'' if native else 'no '}native bfloat16{aside}"
    return Hardware(device, torch.bfloat16 if native else otherwise, reason, large_only=True)


def precision_for(config: Any, precision: str, *, scores: bool = False) -> torch.dtype:
    """The precision of one model. `auto` takes 16 bits only to make a large one fit.

    A model that `scores` would give a reply another score in another batch. Pythia's hidden states
    share a large offset, beside which bfloat16 rounds away most of what tells two texts apart.
    """
    dtype, text = choose_hardware(precision).dtype, config.get_text_config()
    small = 0 < _weights_in_blocks(text) < _SMALL
    pythia = text.model_type == "gpt_neox" and text.vocab_size > 50_000
    if precision == "auto" and (small or pythia or scores):
        return torch.float32
    if pythia and dtype == torch.bfloat16:
        print(f"bfloat16 damages Pythia, so {'it keeps' if small else 'prefer'} float32.")
        return torch.float32 if small else dtype
    return dtype


def _weights_in_blocks(config: Any) -> float:
    """Roughly, or 0 if the config does not tell."""
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_key_value_heads"
    blocks, width, inner, key_heads = (getattr(config, name, None) or 0 for name in names)
    if not all(isinstance(size, int) and size for size in (inner, key_heads)):
        return 12 * blocks * width**2
    # As in Llama: heads may share keys, and the MLP has three matrices, of any width.
    return blocks * width * (2 * width * (1 + key_heads / config.num_attention_heads) + 3 * inner)


def memory_of(device: torch.device) -> int:
    """The bytes that a model on this device can have. One process alone spreads over all GPUs."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().total)
    gpus = [device.index] if "LOCAL_RANK" in os.environ else range(torch.cuda.device_count())
    return sum(torch.cuda.get_device_properties(i).total_memory for i in gpus)


def store_by_columns(model: nn.Module) -> None:
    """Lay frozen float32 matrices out column by column. Their shapes and values stay the same.

    A CPU then multiplies a few rows by them, as each step of decoding does, up to twice as fast.
    A head that is tied to the embeddings is left as it is, or transformers could not save it.
    """
    matrices = {id(m.weight) for m in model.modules() if type(m) is nn.Linear}
    matrices -= {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for weight in model.parameters():
        if weight.is_cpu and type(weight) is nn.Parameter and not weight.requires_grad:
            # The rest is copied too. While any weight is mapped from its file, all of that stays
            # in memory, and Windows cannot rename its folder.
            old, turned = weight.data, id(weight) in matrices and weight.dtype == torch.float32
            weight.data = old.T.contiguous().T if turned else old.clone()


def return_free_memory() -> None:
    """Linux's allocator keeps what training has freed, in pieces too small for other work."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)


def import_bitsandbytes() -> None:
    """Import it with the `kernels` package out of sight.

    On a CPU with bfloat16 it would ask the Hub for a kernel, and warn if none came. That kernel has
    no backward pass, so we never use it.
    """
    log, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    log.addFilter(lambda record: "gemm_4bit_forward" not in record.getMessage())
    sys.modules["kernels"] = None  # type: ignore[assignment]
    with suppress(Exception):  # `quantisation_problem` tells those who need it
        import bitsandbytes  # noqa: F401
    del sys.modules["kernels"]
    if kernels:
        sys.modules["kernels"] = kernels


@functools.cache
def quantisation_problem() -> str | None:
    """Why bitsandbytes cannot quantise on this machine, or None if it can."""
    try:
        import bitsandbytes.functional as bnb

        weights = torch.ones(64, 64, device=choose_hardware().device)
        bnb.dequantize_4bit(*bnb.quantize_4bit(weights, quant_type="nf4"))
    except ModuleNotFoundError:
        return "bitsandbytes is not installed"
    except Exception as error:  # its native library fails in many ways
        return f"bitsandbytes does not work here ({type(error).__name__}: {error})"
    return None


def usable_quantisation(quantise: str) -> str:
    """Settle `auto` as NF4 where that works; refuse a named format that cannot be had."""
    if quantise not in ("auto", "none", "nf4", "fp4", "int8"):
        raise InputError(f"quantise is auto, none, nf4, fp4 or int8, not {quantise!r}.")
    problem = quantise != "none" and quantisation_problem()
    if not problem:
        return "nf4" if quantise == "auto" else quantise
    if quantise != "auto":
        raise InputError(f"quantise={quantise} is impossible: {problem}. Set quantise to none.")
    print(f"Using plain LoRA on unquantised weights: {problem}.")
    return "none"
