"""Choosing a device and a precision from what the hardware does quickly."""

import functools
import os
from dataclasses import dataclass

import torch
from torch import nn

from rlhf_nb.errors import InputError


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    reason: str

    def __str__(self) -> str:
        threads = torch.get_num_threads()
        where = f"CPU, {threads} thread{'s' * (threads > 1)}"
        if self.device.type == "cuda":
            where = torch.cuda.get_device_name(self.device)
        return f"{where}, {str(self.dtype).removeprefix('torch.')} ({self.reason})"


def choose_hardware(precision: str = "auto") -> Hardware:
    """A CUDA GPU if there is one, else the CPU; 16 bits only where the hardware has them.

    Emulated bfloat16 can be a hundred times slower than float32, so it is never chosen unasked.
    """
    if precision not in ("auto", "float32", "bfloat16", "float16"):
        raise InputError(f"precision is auto, float32, bfloat16 or float16, not {precision!r}.")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= (gpus := torch.cuda.device_count()):
            raise InputError(f"Each process needs a GPU of its own, and this machine has {gpus}.")
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        otherwise = torch.float16
    else:
        device = torch.device("cpu")
        features = torch.cpu.get_capabilities()
        native = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
        otherwise = torch.float32
    if precision != "auto":
        slow = precision == "bfloat16" and not native
        return Hardware(device, getattr(torch, precision), "as set" + "; emulated, so slow" * slow)
    if native:
        return Hardware(device, torch.bfloat16, "the hardware has native bfloat16")
    return Hardware(device, otherwise, "the hardware has no native bfloat16")


def store_by_columns(model: nn.Module) -> None:
    """Lay frozen float32 matrices out column by column. Their shapes and values stay the same.

    A CPU then multiplies a few rows by them, as each step of decoding does, up to twice as fast.
    A head that is tied to the embeddings is left as it is, or transformers could not save it.
    """
    matrices = {id(m.weight) for m in model.modules() if type(m) is nn.Linear}
    matrices -= {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for weight in model.parameters():
        if weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad:
            # The rest is copied too: while any weight is mapped from its file, all of that stays.
            old = weight.data
            weight.data = old.T.contiguous().T if id(weight) in matrices else old.clone()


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
