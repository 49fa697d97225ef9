from dataclasses import replace

import pytest
import torch

from rlhf_nb import InputError
from rlhf_nb.models.export import export
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.loading import Loading
from rlhf_nb.models.samples import Samples, Sampling
from rlhf_nb.models.value import Guide, ValueModel

KINDS = ["llama", "gpt_neox", "bloom", "gpt2", "gemma2", "tiny:t5"]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_no_strength_a_zero_head_or_a_constant_value_gives_the_base_sampler(load, nudge, rows):
    base, sampling = load("llama"), Sampling(6, temperature=0.7)
    zero, constant, trained = (ValueModel.from_language_model(base, rank=2) for _ in range(3))
    constant.head.bias.data.fill_(10)
    expected = base.sample(rows, sampling, seed=0).tokens
    for model, strength in [(zero, 5), (constant, 5), (nudge(trained), 0), (trained, 20)]:
        guided = base.sample(rows, sampling, seed=0, guide=Guide([model], [strength], k=5))
        assert guided.tokens.equal(expected) == (strength != 20)


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_guided_sampling_follows_the_uncached_formula(load, nudge, rows, kind):
    base = load(kind)
    value = nudge(ValueModel.from_language_model(base, blocks=2, rank=2))
    guide = Guide([value], [3.0], k=4)
    samples = base.sample(rows[:3], Sampling(3, 0.7, stop=("e",)), seed=0, guide=guide)
    close(samples.pad([s.unguided_logprobs for s in samples]), base.logprobs(samples, 0.7))
    for sample in samples:
        all_logits = base.logits(base.hidden(Samples([sample]))[0])
        for t, shown in enumerate(guide.explain(base, sample)):
            logits, top = all_logits[t], all_logits[t].topk(4).indices
            options = [replace(sample, reply_ids=[*sample.reply_ids[:t], int(c)]) for c in top]
            values = value.values(Samples(options))[:, -1]
            close(shown["values"], [values.tolist()])
            logits[top] += 3 * (values - values.mean())
            close(sample.logprobs[t], (logits / 0.7).log_softmax(0)[sample.reply_ids[t]].item())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [0, 2])
def test_a_shortened_value_model_reloads(load, nudge, rows, tmp_path, kind, rank):
    base = load(kind)
    depth, samples = len(base.blocks), base.encode(rows)
    model = nudge(ValueModel.from_language_model(base, blocks=1, rank=rank))
    assert len(base.blocks) == base.model.config.num_hidden_layers == depth
    assert len(model.blocks) == (depth if kind == "tiny:t5" else 1)
    model.save(tmp_path)
    close(ValueModel.load(tmp_path, Loading("float32")).values(samples), model.values(samples))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_value_model_cut_from_an_adapted_start_reloads_quietly(load, nudge, rows, tmp_path):
    nudge(load("llama").with_lora(2, alpha=4)).save(tmp_path / "start")
    start = LanguageModel.load(tmp_path / "start", Loading("float32"))
    model, samples = nudge(ValueModel.from_language_model(start, blocks=1)), start.encode(rows)
    model.save(tmp_path / "value")
    again = ValueModel.load(tmp_path / "value", Loading("float32"))
    close(again.values(samples), model.values(samples))


def test_a_seq2seq_value_model_has_a_seq2seq_adapter(load):
    model = ValueModel.from_language_model(load("tiny:t5"), rank=2)
    assert model.model.peft_config["default"].task_type == "SEQ_2_SEQ_LM"


def test_another_vocabulary_is_refused(built, load, rows):
    other = LanguageModel.load(built("llama"), Loading("float32"))
    other.codec.tokenizer.add_tokens(["<new>"])
    guide = Guide([ValueModel.from_language_model(other, rank=2)], [1.0])
    with pytest.raises(InputError, match="share a vocabulary"):
        load("llama").sample(rows, Sampling(2), guide=guide)


def test_a_value_model_and_a_language_model_are_not_confused(load, tmp_path):
    with pytest.raises(InputError, match="no value model"):
        ValueModel.load(tmp_path)
    ValueModel.from_language_model(load("llama"), rank=2).save(tmp_path / "value")
    with pytest.raises(InputError, match="nothing to merge"):
        export(tmp_path / "value", tmp_path / "out")
