import pytest
import transformers as hf

from rlhf_nb import InputError
from rlhf_nb.models.download import fetch
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.loading import Loading
from rlhf_nb.models.samples import Sample, Samples, Sampling
from rlhf_nb.models.text import Codec


def codec(name="tiny:llama", template="auto", max_length=1024):
    return Codec(hf.AutoTokenizer.from_pretrained(fetch(name)), template, max_length)


def test_masks_come_from_lengths_when_padding_and_eos_share_an_id(built, plain_logprobs):
    model = LanguageModel.load(built("llama", pad="</s>"), Loading("float32"))
    samples = Samples([Sample({}, "", [1, 9], ids) for ids in ([5, 6, 2], [7, 2])])
    assert model.codec.tokenizer.pad_token_id == 2
    assert samples.tokens.where(samples.mask, -100).tolist() == [[5, 6, 2], [7, 2, -100]]
    assert model.logprobs(samples).allclose(plain_logprobs(model.transformer, samples), atol=1e-4)


@pytest.mark.parametrize(
    "template",
    [
        "auto",
        "desk",
        "chatml",
        "{{ bos_token + messages[0].content }}",
        "{{ messages[0].content }}",
    ],
)
@pytest.mark.parametrize("max_length", [6, 1024])
def test_a_prompt_has_one_bos_if_the_tokenizer_has_any(template, max_length):
    ids = codec("tiny:llama", template, max_length).encode_prompt("Where on earth is my parcel?")
    assert (ids[0], ids.count(1)) == (1, 1)
    assert len(ids) <= max_length


def test_a_tokenizer_without_bos_gets_none():
    assert 1 not in codec("tiny:gpt_neox").encode_prompt("Hello")


@pytest.mark.parametrize("prompt", ["Answer: ", "Answer:", "Answer:\n"])
def test_a_space_at_the_boundary_leaves_prompt_and_reply_whole(load, prompt):
    model = load("tiny:llama", template="plain")
    yes, no = model.encode([{"prompt": prompt, "reply": reply} for reply in ("yes", "no")])
    assert yes.prompt_ids == no.prompt_ids
    assert model.codec.decode(yes.prompt_ids) == prompt
    assert [model.codec.decode(s.reply_ids).strip() for s in (yes, no)] == ["yes", "no"]
    assert yes.reply_ids.count(model.codec.tokenizer.eos_token_id) == 1


def test_every_turn_of_a_dialogue_is_rendered():
    prompt = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Help\n\nAssistant:"
    rendered = codec(template="desk").render(prompt)
    assert rendered == "<s>Customer: Hi\nAgent: Hello\nCustomer: Help\nAgent:"


def test_a_long_prompt_loses_its_start_and_the_loss_is_counted(load):
    model, prompt = load("tiny:llama", max_length=24), "one two three " * 20
    whole = load("tiny:llama").codec.encode_prompt(prompt)
    (sample,) = model.sample([prompt], Sampling(8))
    assert sample.prompt_ids == [1, *whole[-15:]]
    assert model.codec.truncation([prompt, "Hi"], room=8) == {
        "prompts": 2,
        "prompts_shortened": 1,
        "tokens_removed": len(whole) - 16,
    }
    with pytest.raises(InputError, match="max_new_tokens"):
        model.sample([prompt], Sampling(24))


def test_a_reply_that_is_cut_off_gets_no_eos(load):
    (sample,) = load("tiny:llama", max_length=24).encode([{"prompt": "Hi", "reply": "no " * 40}])
    assert len(sample.prompt_ids + sample.reply_ids) == 24
    assert not sample.finished
    assert 2 not in sample.reply_ids


def test_a_misspelt_template_is_refused():
    with pytest.raises(InputError, match="'chatml'"):
        codec(template="chatlm")
