import pytest
import torch
import transformers as hf

from rlhf_nb import InputError
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.export import export
from rlhf_nb.models.hardware import quantisation_problem
from rlhf_nb.models.loading import Loading
from rlhf_nb.rewards import classifier_reward

FLOAT32, AUTO = Loading("float32"), hf.AutoModelForSequenceClassification


def scores(model, rows):
    return classifier_reward(model)([r["prompt"] for r in rows], [r["reply"] for r in rows])


def plain_scores(folder, texts):
    model, tokenizer = AUTO.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits[0] for text in texts])


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "bloom", "gpt2", "bert", "deberta-v2"])
@pytest.mark.parametrize("pad", ["<pad>", "</s>"])
def test_batched_scores_are_those_of_plain_transformers_alone(built, rows, kind, pad):
    folder = built(kind, AUTO, pad, num_labels=1)
    ours = scores(Classifier.load(folder, FLOAT32, "{prompt} {reply}{eos}"), rows)
    close(ours, plain_scores(folder, [f"{row['prompt']} {row['reply']}</s>" for row in rows]))
    assert ours[1] == ours[3]
    assert ours[0] != ours[2]


@pytest.mark.parametrize("template", ["chat", "{prompt} {reply}"])
def test_two_replies_to_one_dialogue_score_differently(built, template):
    model = Classifier.load(built("llama", AUTO, num_labels=1), FLOAT32, template)
    prompt = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Help\n\nAssistant:"
    first, second = classifier_reward(model)([prompt] * 2, ["Of course.", "No."])
    assert first != second


@pytest.mark.parametrize("kind", ["llama", "bert", "deberta-v2"])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_new_head_starts_at_zero_and_is_saved_whole(built, nudge, rows, tmp_path, kind, rank):
    """An encoder's checkpoint lacks the pooler too, which must not come back random."""
    base = built(kind) if kind == "llama" else built(kind, hf.AutoModelForMaskedLM)
    model = Classifier.untrained(base, FLOAT32, "{reply} {0} {prompt}", rank=rank)
    assert not scores(model, rows).any()
    assert not model.transformer.get_input_embeddings().weight.requires_grad
    nudge(model).save(tmp_path / "saved")
    expected = scores(model, rows)
    close(scores(Classifier.load(tmp_path / "saved", FLOAT32), rows), expected)
    export(tmp_path / "saved", tmp_path / "plain")
    texts = [f"{row['reply']} {{0}} {row['prompt']}" for row in rows]
    close(plain_scores(tmp_path / "plain", texts), expected)


@pytest.mark.skipif(bool(quantisation_problem()), reason="no bitsandbytes")
@pytest.mark.parametrize("quantise", ["fp4", "int8"])
def test_a_quantised_reward_model_reloads(built, nudge, rows, tmp_path, quantise):
    loading = Loading("float32", quantise)
    model = nudge(Classifier.untrained(built("gpt_neox"), loading, rank=2))
    model.save(tmp_path)
    close(scores(Classifier.load(tmp_path, loading), rows), scores(model, rows))


def test_a_random_head_never_supplies_rewards(built, load, tmp_path):
    load("llama").with_lora(2, 4).save(tmp_path)
    faults = {
        built("llama"): "no trained head",
        built("llama", AUTO, num_labels=2): "2 labels",
        str(tmp_path): "no one-output head",
    }
    for path, fault in faults.items():
        with pytest.raises(InputError, match=fault) as refusal:
            Classifier.load(path, FLOAT32)
        assert path in str(refusal.value)


def test_a_template_must_show_the_reply(built):
    with pytest.raises(InputError, match="reward_template"):
        Classifier.load(built("llama", AUTO, num_labels=1), FLOAT32, "{prompt} {response}")


@pytest.mark.parametrize("template", ["chat", "{prompt} {reply}"])
def test_a_long_prompt_is_cut_before_the_replies_are(built, template):
    folder = built("llama", AUTO, num_labels=1)
    model = Classifier.load(folder, Loading("float32", max_length=80), template)
    (yes, no), cut = model.encode("Tell me more. " * 30, ["Yes, gladly.", "No."])
    assert cut
    assert (len(yes), yes[0], yes[:10]) == (80, 1, no[:10])
    assert model.codec.decode(yes).endswith("Yes, gladly.")
    assert model.codec.decode(no).endswith("No.")
    (long,), cut = model.encode("Hi", ["Yes. " * 90])
    assert (len(long), cut) == (80, True)
    assert "Hi" in model.codec.decode(long)
