"""A machine that has bfloat16 gets the results of one that has not."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig

from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.hardware import choose_hardware, precision_for, quantisation_problem
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.loading import Loading
from rlhf_nb.rewards import classifier_reward
from rlhf_nb.tasks.cases import cases

PYTHIA = "EleutherAI/pythia-70m-deduped"
LARGE = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}


@pytest.fixture(autouse=True)
def _native_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    assert choose_hardware().dtype == torch.bfloat16


def test_auto_takes_sixteen_bits_only_for_a_large_language_model():
    llama, pythia = (AutoConfig.for_model(kind, **LARGE) for kind in ("llama", "gpt_neox"))
    assert precision_for(llama, "auto") == precision_for(pythia, "bfloat16") == torch.bfloat16
    assert precision_for(llama, "auto", scores=True) == torch.float32
    assert precision_for(pythia, "auto") == torch.float32


@pytest.mark.parametrize("name", ["tiny:llama", "tiny:bloom", "tiny:gpt_neox", "tiny:t5"])
def test_a_small_model_gives_its_float32_numbers(name):
    auto, plain = (LanguageModel.load(name, Loading(each)) for each in ("auto", "float32"))
    samples = plain.encode(cases()[:4], "chosen")
    assert auto.logprobs(samples).equal(plain.logprobs(samples))


@pytest.mark.pretrained
def test_smollm_keeps_float32():
    assert LanguageModel.load("HuggingFaceTB/SmolLM2-135M").dtype == torch.float32


@pytest.mark.pretrained
@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_pythias_scores_are_those_of_float32_in_any_batch(precision):
    def reward(precision):
        model = Classifier.untrained(PYTHIA, Loading(precision), "{reply}")
        torch.nn.init.normal_(model.model.score.weight, 0, 0.05, torch.Generator().manual_seed(0))
        return classifier_reward(model)

    replies, ours = [row["chosen"] for row in cases()[:12]], reward(precision)
    together = ours([""] * 12, replies)
    alone = torch.cat([ours([""], [reply]) for reply in replies])
    assert together.equal(reward("float32")([""] * 12, replies))
    assert (together - alone).abs().max() < 0.01 * together.std()


@pytest.mark.skipif(bool(quantisation_problem()), reason="needs bitsandbytes")
@pytest.mark.slow
def test_bitsandbytes_asks_the_hub_for_no_kernel_and_does_not_warn():
    program = """
import ctypes, sys
import kernels

asked, plain = [], ctypes.CDLL.__getitem__
kernels.get_kernel = lambda *a, **k: asked.append(a) or 1 / 0
ctypes.CDLL.__getitem__ = lambda lib, name: (
    (lambda: True) if name == "has_avx512bf16_cpu" else plain(lib, name)
)
import rlhf_nb.models
from bitsandbytes.backends.cpu import ops

assert ops.gemm_4bit_forward_kernel is None  # so it took the branch of such a CPU
assert not asked and sys.modules["kernels"] is kernels
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "gemm_4bit" not in done.stderr, done.stderr
