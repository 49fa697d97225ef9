"""Long replies get the log-probabilities of transformers' own forward pass."""

from dataclasses import replace

import pytest
import torch

from rlhf_nb.models import LanguageModel, Sampling
from rlhf_nb.models.fast import long_decoder, products
from rlhf_nb.models.fast.decoder import start_generating
from rlhf_nb.models.fast.long_decoder import LongDecoder
from rlhf_nb.models.loading import Loading

PROMPTS = ["Hi", "My parcel has not come, and nobody answers the telephone.", "It is wet.", "Hi"]
LONG = Sampling(64, 1.0, stop=("z", "q", "k", "v", "x"))
KINDS = {
    "llama": {"attention_bias": True},
    "tied": {},
    "qwen2": {"use_sliding_window": False},
    "mistral": {"sliding_window": None},
}
COPIES = {
    "frozen": lambda model: model,
    "adapter": lambda model: model.with_lora(2, 4),
    "some adapters": lambda model: model.with_lora(2, 4, ["k_proj", "up_proj", "lm_head"]),
    "top blocks": lambda model: model.with_top_blocks(1),
}


@pytest.fixture
def published(built):
    """With weights of 16 bits, as real checkpoints have, and biases that are not 0."""

    def load(kind, bits=torch.bfloat16):
        model = LanguageModel.load(built(kind, **KINDS[kind]), Loading("float32"))
        for name, weight in model.named_parameters():
            weight.copy_((weight + 0.1 * name.endswith("bias")).to(bits))
        return model

    return load


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("kind", KINDS)
def test_logprobs_are_the_plain_ones(published, nudge, plain_logprobs, monkeypatch, kind, copy):
    monkeypatch.setattr(long_decoder, "_SHELF", 5)
    model = nudge(COPIES[copy](published(kind)))
    with torch.no_grad():
        assert isinstance(start_generating(model, [model.probe], 64), LongDecoder)
    samples = model.sample(PROMPTS, LONG, 3, seed=0)
    assert len({len(sample.reply_ids) for sample in samples}) > 3  # they leave the batch in turn
    plain = plain_logprobs(model.transformer, samples)
    for ours in (samples.pad([sample.logprobs for sample in samples]), model.logprobs(samples)):
        torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


def test_a_reply_does_not_depend_on_its_batch(published):
    model = published("llama")
    together = model.sample(PROMPTS, LONG, seed=1).replies
    assert together == model.sample(PROMPTS, replace(LONG, batch_size=1), seed=1).replies


@pytest.mark.skipif(not products._HALVES, reason="this CPU has no float16 product")
def test_weights_are_halved_only_where_that_rounds_nothing_and_never_go_stale(published):
    exact, fine = (published("llama", bits).blocks[0] for bits in (torch.bfloat16, torch.float32))
    assert products.halved([fine.mlp.up_proj]) is None
    assert products.halved([layer := exact.mlp.up_proj]) is not None
    rows = torch.randn(3, layer.in_features)
    for edited in (layer.weight, layer.weight.data):
        edited.mul_(2)
        torch.testing.assert_close(products.joined(layer, halve=True)(rows), layer(rows))


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("tokens", [8, 64])
def test_a_merged_adapter_is_decoded_from_halved_weights_too(
    published, nudge, plain_logprobs, tmp_path, copy, tokens
):
    published("llama").save(tmp_path / "base")
    base = LanguageModel.load(tmp_path / "base", Loading("float32"))
    nudge(base.with_lora(2, 4, ["q_proj", "v_proj", "down_proj"])).save(tmp_path / "adapter")
    start = LanguageModel.load(tmp_path / "adapter", Loading("float32"))
    layer = start.blocks[0].mlp.down_proj
    assert not layer.weight.allclose(base.blocks[0].mlp.down_proj.weight, atol=1e-3)
    assert (products.halved([layer]) is not None) == products._HALVES
    model = nudge(COPIES[copy](start), 1)
    samples = model.sample(PROMPTS, replace(LONG, max_new_tokens=tokens), 3, seed=0)
    drawn = samples.pad([sample.logprobs for sample in samples])
    for other in (plain_logprobs(model.transformer, samples), model.logprobs(samples)):
        torch.testing.assert_close(drawn, other, atol=1e-4, rtol=1e-4)


def test_short_replies_sliding_windows_and_long_shared_prompts_keep_the_tree(load):
    llama, prompt = load("llama"), [5] * 300
    assert long_decoder.suits(llama, [prompt, prompt[1:]], 64)
    assert not long_decoder.suits(llama, [prompt], 16)
    assert not long_decoder.suits(llama, [prompt] * 8, 64)
    assert not long_decoder.suits(load("mistral"), [prompt], 64)
