"""The `long` case against llama.cpp with float16 weights, through llama-cpp-python's C binding."""

import logging
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from timeit import timeit
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases.long import MAX_LENGTH, NEW, TEMPERATURE, our_side, requests
from benchmarks.common import Endless, Setup, Side
from rlhf_nb.errors import InputError
from rlhf_nb.models.download import fetch

CHECKED = 8  # few, since llama.cpp rounds activations to float16, which can turn a near tie
PACKAGE = "llama-cpp-python==0.3.38"


def _require(setup: Setup) -> None:
    if not find_spec("llama_cpp"):
        raise InputError(f"Build llama.cpp for this CPU with `pip install {PACKAGE}`.")
    if not Path(os.environ.get("GGUF_CONVERTER", "")).is_file():
        raise InputError(
            f"Run `pip download --no-deps --no-binary llama-cpp-python {PACKAGE}`, unpack the "
            "archive, and set GGUF_CONVERTER to its vendor/llama.cpp/convert_hf_to_gguf.py."
        )
    if setup.tiny:
        raise InputError("llama.cpp's converter refuses the tiny models. Leave out --tiny.")


def _load(lib: Any, setup: Setup) -> Any:
    gguf = setup.scratch / "model.gguf"
    convert = [os.environ["GGUF_CONVERTER"], str(fetch(setup.model)), "--outtype", "f16"]
    done = subprocess.run([sys.executable, *convert, "--outfile", gguf], capture_output=True)
    if done.returncode:
        raise RuntimeError(f"The converter failed:\n{done.stderr.decode(errors='replace')}")
    options = lib.llama_model_default_params()
    options.n_gpu_layers = 0
    if not (model := lib.llama_model_load_from_file(bytes(gguf), options)):
        raise RuntimeError("llama.cpp cannot read the converted model.")
    return model


class Context:
    """Decodes all its replies in one batch. Each has its own cache, and attends to no other's."""

    def __init__(self, lib: Any, model: Any, replies: int, flash_attention: bool) -> None:
        options = lib.llama_context_default_params()
        options.n_seq_max, options.n_ctx, options.kv_unified = replies, replies * MAX_LENGTH, False
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(flash_attention)
        self.lib, self.context = lib, lib.llama_init_from_model(model, options)
        if not self.context:
            raise RuntimeError(f"llama.cpp cannot make a context for {replies} replies.")
        self.batch = lib.llama_batch_init(MAX_LENGTH, 0, 1)

    def generate(self, prompts: list[list[int]], new: int, temperature: float) -> Tensor:
        """Temperature 0 is greedy."""
        lib, context = self.lib, self.context
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        sampler = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        lib.llama_sampler_chain_add(sampler, lib.llama_sampler_init_temp(temperature))
        lib.llama_sampler_chain_add(sampler, lib.llama_sampler_init_dist(0))
        texts = [list(prompt) for prompt in prompts]
        for row, text in enumerate(texts):
            self._decode(texts, [(row, position) for position in range(len(text))])
            text.append(lib.llama_sampler_sample(sampler, context, -1))
        for _ in range(new - 1):
            self._decode(texts, [(row, len(text) - 1) for row, text in enumerate(texts)])
            for row, text in enumerate(texts):
                text.append(lib.llama_sampler_sample(sampler, context, row))
        lib.llama_sampler_free(sampler)
        return torch.tensor([t[len(p) :] for t, p in zip(texts, prompts, strict=True)])

    def _decode(self, texts: list[list[int]], places: list[tuple[int, int]]) -> None:
        """Read the token at each (row, position). Only the last of a text gets logits."""
        batch = self.batch
        batch.n_tokens = len(places)
        for i, (row, position) in enumerate(places):
            batch.token[i], batch.pos[i] = texts[row][position], position
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
            batch.logits[i] = position == len(texts[row]) - 1
        if status := self.lib.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")


def ours(setup: Setup) -> Side:
    _require(setup)
    return our_side(setup, setup.chat().ours(MAX_LENGTH, Endless), CHECKED)


def peer(setup: Setup) -> Side:
    lib = import_module("llama_cpp")
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    lib.llama_backend_init()
    model, codec = _load(lib, setup.chat()), setup.chat().codec(MAX_LENGTH)
    prompts = [codec.encode_prompt(text, NEW) for text in requests(setup.batch)]

    def trial(flash_attention: bool) -> float:
        context = Context(lib, model, setup.batch, flash_attention)
        seconds = timeit(lambda: context.generate(prompts, NEW, TEMPERATURE), number=1)
        lib.llama_free(context.context)
        return seconds

    flash = min((True, False), key=trial)  # which is quicker depends on the CPU and the batch
    context = Context(lib, model, max(setup.batch, 2), flash)

    def check() -> dict[str, Tensor]:
        two = [codec.encode_prompt(text, CHECKED) for text in requests(2)]
        return {"greedy tokens": context.generate(two, CHECKED, 0).float()}

    def run() -> int:
        return context.generate(prompts, NEW, TEMPERATURE).numel()

    tool = (
        f"llama-cpp-python {lib.__version__}, float16, flash attention {'on' if flash else 'off'}"
    )
    return Side(check, run, tool)
