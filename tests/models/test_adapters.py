"""Trainable copies, their precisions, and what survives saving."""

import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

from rlhf_nb import InputError
from rlhf_nb.files import atomic
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.export import export
from rlhf_nb.models.hardware import quantisation_problem
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.loading import Loading
from rlhf_nb.models.network import inputs_of
from rlhf_nb.models.samples import Sampling
from rlhf_nb.models.value import ValueModel
from rlhf_nb.training import Run
from rlhf_nb.training.optimiser import Optimiser

FLOAT32 = Loading("float32")
needs_bitsandbytes = pytest.mark.skipif(bool(quantisation_problem()), reason="no bitsandbytes")


def close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def train(model, samples, steps=3):
    optimiser = Optimiser(model, 1e-2)
    for _ in range(steps):
        optimiser.backward(-model.logprobs(samples).mean())
        optimiser.step()
    return model


@pytest.mark.parametrize("kind", ["llama", "bloom", "gpt2"])
@pytest.mark.parametrize("lora", [True, False])
def test_a_copy_starts_as_the_original_and_trains_alone(load, rows, kind, lora):
    base = load(kind)
    samples, weights = base.encode(rows), {k: v.clone() for k, v in base.state_dict().items()}
    before = base.logprobs(samples)
    model = base.with_lora(2, 4) if lora else base.with_top_blocks(1)
    close(model.logprobs(samples), before, 1e-6)
    assert train(model, samples).logprobs(samples).sum() > before.sum() + 1
    assert all(weight.equal(weights[name]) for name, weight in base.state_dict().items())
    assert base.logprobs(samples).equal(before)


def test_only_the_top_blocks_and_the_final_norm_train(load):
    model = load("bloom").with_top_blocks(1).transformer.transformer
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert {"h.2" if n.startswith("h.2.") else n.split(".")[0] for n in names} == {"h.2", "ln_f"}


def test_an_adapter_depends_on_its_seed_alone(load):
    state = torch.get_rng_state()
    first, again, other = (load("llama").with_lora(2, 4, seed=s).state_dict() for s in (0, 0, 1))
    assert all(first[name].equal(again[name]) for name in first)
    assert not all(first[name].equal(other[name]) for name in first)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda load: load("bloom").with_lora(2, 4, ["q_proj"]), "query_key_value"),
        (lambda load: load("llama").with_top_blocks(4), "has 3 blocks"),
        (lambda load: load("llama").with_top_blocks(0), "has 3 blocks"),
        (lambda load: load("tiny:t5").with_top_blocks(1), "lora_rank"),
        (lambda load: load("llama").with_lora(2, 4).with_lora(2, 4), "Save it"),
    ],
)
def test_a_copy_that_could_not_train_properly_is_refused(load, make, message):
    with pytest.raises(InputError, match=message):
        make(load)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("kind", ["llama", "tied", "tiny:bloom"])
def test_lora_on_the_output_head_survives_saving_and_merging(
    load, nudge, rows, plain_logprobs, tmp_path, kind
):
    model = nudge(load(kind).with_lora(2, 4, ["all-linear", "lm_head"]))
    assert any("lm_head.lora_B" in name for name in model.state_dict())
    samples = model.encode(rows)
    expected = model.logprobs(samples)
    with atomic(tmp_path / "adapter") as draft:
        model.save(draft)
    in_peft = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    close(plain_logprobs(in_peft, samples), expected)
    export(tmp_path / "adapter", tmp_path / "merged")
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    close(plain_logprobs(merged, samples), expected)


@pytest.mark.parametrize(("lesson", "result"), [("oaif", "adapter"), ("ppo", "policy")])
def test_an_export_gives_the_same_greedy_replies(load, nudge, tmp_path, lesson, result):
    base, run = load("llama", template="desk"), tmp_path / lesson
    model = nudge(base.with_lora(2, 4) if result == "adapter" else base.with_top_blocks(1))
    with Run(run) as running:
        running.save(model, result)
    export(run, tmp_path / "out")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Help!"}], add_generation_prompt=True, return_tensors="pt"
    )
    plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    (sample,) = model.sample(["Help!"], Sampling(8, temperature=0))
    whole = plain.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()
    assert whole == sample.prompt_ids + sample.reply_ids
    with pytest.raises(InputError, match="not empty"):
        export(run, tmp_path / "out")
    with pytest.raises(InputError, match="no trained model"):
        export(tmp_path, tmp_path / "other")


QUANTISED = [pytest.param(q, marks=needs_bitsandbytes) for q in ("nf4", "fp4", "int8")]


@pytest.mark.parametrize("quantise", ["none", *QUANTISED])
def test_an_adapter_on_an_adapter_trains_and_reloads(built, rows, tmp_path, quantise):
    """The reference is the first adapter's model, not the base with every adapter off."""
    loading = Loading("float32", quantise)
    base = LanguageModel.load(built("llama"), loading)
    samples, start = base.encode(rows), base
    for name in ("sft", "policy"):
        model = start.with_lora(2, 4)  # before its first use, which moves int8's scales
        before = start.logprobs(samples)
        close(model.logprobs(samples), before)
        after = train(model, samples).logprobs(samples)
        assert after.sum() > before.sum() + 1
        assert start.logprobs(samples).equal(before)
        model.save(tmp_path / name)
        start = LanguageModel.load(tmp_path / name, loading)
        close(LanguageModel.load(tmp_path / name, loading).logprobs(samples), after)
    assert len(start.sample(rows, Sampling(3))) == len(rows)
    assert any(not w.is_floating_point() for w in start.parameters()) == (quantise != "none")


@needs_bitsandbytes
def test_quantised_weights_are_neither_trained_directly_nor_repacked(built, monkeypatch, rows):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    base = LanguageModel.load(built("llama"), Loading("float32", "nf4"))
    base.sample(rows, Sampling(2))
    scales = [w.quant_state for w in base.parameters() if hasattr(w, "quant_state")]
    assert scales and not any(getattr(s, "packing_format_for_cpu", False) for s in scales)
    with pytest.raises(InputError, match="lora_rank"):
        base.with_top_blocks(1)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "bloom"])
def test_sixteen_bits_train_float32_weights_from_zero_kl(load, rows, kind, precision):
    base = load(kind, precision=precision)
    for model in (base.with_lora(2, 4), base.with_top_blocks(1)):
        samples = model.sample(rows[:2], Sampling(4), seed=0)
        before = base.logprobs(samples)
        assert model.logprobs(samples).equal(before)
        assert {w.dtype for w in model.parameters() if w.requires_grad} == {torch.float32}
        assert Optimiser(model, 1e-3).scaler.is_enabled() == (precision == "float16")
        assert train(model, samples, 2).logprobs(samples).sum() > before.sum()


@pytest.mark.parametrize("kind", ["llama", "bloom", "opt", "tiny:t5"])
def test_checkpointing_recomputes_blocks_and_changes_no_gradient(load, nudge, rows, kind):
    calls, gradients = [], []
    for on in (False, True):
        model = nudge(load(kind, activation_checkpointing=on).with_lora(2, 4))
        layer = next(m for m in model.blocks[-1].modules() if "Norm" in type(m).__name__)
        loss = model.logprobs(model.encode(rows)).mean()
        with inputs_of(layer) as seen:
            loss.backward()
        calls.append(bool(seen))
        gradients.append([w.grad for w in model.parameters() if w.requires_grad])
    assert calls == [False, True]
    close(*gradients, 1e-5)


def test_checkpointing_sends_no_gradient_through_a_frozen_trunk(load, rows):
    model = load("llama", activation_checkpointing=True).with_top_blocks(1)
    with inputs_of(model.blocks[-1]) as seen:
        assert model.logprobs(model.encode(rows)).requires_grad
    assert not seen[0].requires_grad


SCORE = """
def score(evaluator, classifier, value, rows):
    from rlhf_nb.rewards import classifier_reward, yes_no_probabilities

    prompts, replies = ([row[key] for row in rows] for key in ("prompt", "reply"))
    return [
        *yes_no_probabilities(evaluator, prompts)[0].log().tolist(),
        *classifier_reward(classifier)(prompts, replies).tolist(),
        *value.values(evaluator.encode(rows))[:, 0].tolist(),
    ]

if __name__ == "__main__":
    import json, pathlib, sys
    from rlhf_nb.models.classifier import Classifier, Loading
    from rlhf_nb.models.language import LanguageModel
    from rlhf_nb.models.value import ValueModel

    kinds = LanguageModel, Classifier, ValueModel
    models = [k.load(pathlib.Path(sys.argv[1], k.__name__), Loading("float32")) for k in kinds]
    print(json.dumps(score(*models, json.loads(sys.argv[2]))))
"""


@pytest.mark.slow
def test_saved_models_score_the_same_in_a_new_process_after_a_move(load, nudge, rows, tmp_path):
    load("tiny:llama", template="desk").save(tmp_path / "run" / "base")
    base = LanguageModel.load(tmp_path / "run" / "base", Loading("float32", template="evaluator"))
    models = [
        nudge(base.with_lora(2, 4, ["all-linear", "lm_head"])),
        nudge(Classifier.untrained("tiny:gpt_neox", FLOAT32, "Q: {prompt} A: {reply}", rank=2)),
        nudge(ValueModel.from_language_model(base, blocks=1, rank=2)),
    ]
    for model in models:
        model.save(tmp_path / "run" / type(model).__name__)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    command = [sys.executable, "-c", SCORE, str(moved), json.dumps(rows)]
    done = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr.decode()
    exec(SCORE, here := {"__name__": "here"})
    expected = here["score"](*models, rows)
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx(expected, abs=1e-5, rel=1e-5)
