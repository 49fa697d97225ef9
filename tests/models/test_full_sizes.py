"""The full profile's models at their real sizes, on the meta device, which holds no numbers.

The configs of SmolLM2 and Pythia 1.4B were compared with the Hub's. The other sizes, and all the
counts of weights, are written from memory of the published ones, and check each other.
"""

import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from rlhf_nb.errors import InputError
from rlhf_nb.models import ActorCritic, Classifier, LanguageModel, Loading, ValueModel
from rlhf_nb.models.download import fetch
from rlhf_nb.models.loading import memory_needed
from rlhf_nb.models.network import Network
from rlhf_nb.recipes.building import loading, lora_options, trainable
from rlhf_nb.recipes.lesson import lessons, resolve
from rlhf_nb.recipes.reward_training import new_reward_model
from rlhf_nb.recipes.starting_policy import reference_for
from rlhf_nb.settings import MODELS

PAGE = Path(__file__).resolve().parents[2] / "docs" / "full-profile.md"


def config(kind, blocks, width, heads, vocab, inner=None, key_heads=None, tied=False, **more):
    sizes = {"num_hidden_layers": blocks, "hidden_size": width, "num_attention_heads": heads}
    more |= {"intermediate_size": inner} if inner else {}
    more |= {"num_key_value_heads": key_heads} if key_heads else {}
    return {"model_type": kind, "vocab_size": vocab, "tie_word_embeddings": tied} | sizes | more


def long(positions):
    return {"max_position_embeddings": positions}


RELATIVE = {"relative_attention": True, "position_biased_input": False, "position_buckets": 256}
RELATIVE |= {"norm_rel_ebd": "layer_norm", "share_att_key": True, "pos_att_type": "p2c|c2p"}
PUBLISHED = {
    "openlm-research/open_llama_7b": (
        6_738_415_616,
        config("llama", 32, 4096, 32, 32000, 11008, **long(2048)),
    ),
    "hanseungwook/vas-llama-2-7b-hh-sft": (
        6_738_415_616,
        config("llama", 32, 4096, 32, 32000, 11008, **long(4096)),
    ),
    "hanseungwook/vas-tiny-llama-1.1b-hh-sft": (
        1_100_048_384,
        config("llama", 22, 2048, 32, 32000, 5632, 4, **long(2048)),
    ),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": (
        1_711_376_384,
        config("llama", 24, 2048, 32, 49152, 8192, tied=True, **long(8192)),
    ),
    "Qwen/Qwen2.5-1.5B-Instruct": (
        1_543_714_304,
        config("qwen2", 28, 1536, 12, 151936, 8960, 2, tied=True, **long(32768)),
    ),
    "EleutherAI/pythia-1.4b": (1_414_647_808, config("gpt_neox", 24, 2048, 16, 50304, 8192)),
    "EleutherAI/pythia-2.8b": (2_775_208_960, config("gpt_neox", 32, 2560, 32, 50304, 10240)),
    "EleutherAI/pythia-6.9b-deduped": (
        6_857_302_016,
        config("gpt_neox", 32, 4096, 32, 50432, 16384),
    ),
    "bigscience/bloom-1b7": (1_722_408_960, config("bloom", 24, 2048, 16, 250880, tied=True)),
    "OpenAssistant/reward-model-deberta-v3-large-v2": (
        435_062_785,
        config("deberta-v2", 24, 1024, 16, 128100, 4096, num_labels=1, **RELATIVE),
    ),
}
FULL = [name for name, each in lessons().items() if "model" in each.defaults({"profile": "full"})]
FULL.remove("human")  # which trains no transformer, and whose encoder fits a laptop
FULL.remove("scratch")  # which keeps the laptop's model, and loads it with transformers alone

LLAMA = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
NEOX = {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}  # BLOOM's names too
# For each model that a lesson trains: its adapted layers, and its trainable weights.
# An adapter has rank × (inputs + outputs) for each layer, and a head has its own.
TRAINED = {
    "evaluator": [(LLAMA | {"lm_head"}, 32 * (32 * (11 * 4096 + 3 * 11008) + 4096 + 32000))],
    "relabel": [(NEOX, 16 * 32 * 16 * 4096 + 4096)],
    "ppo": [
        (set(), 4 * (12 * 2048**2 + 13 * 2048) + 2 * 2048 + (2048 + 2) * 4096 + 1),
        (NEOX, 16 * 24 * 16 * 2048 + 2048),
    ],
    "vas": [({"q_proj", "v_proj"}, 16 * 22 * (3 * 2048 + 256) + 2048 + 1)],
    "oaif": [(LLAMA, 8 * 32 * (11 * 4096 + 3 * 11008))],
    "dpo": [(set(), 2_775_208_960 - 2 * 50304 * 2560)],  # all but the embeddings and the head
    "grpo": [(set(), 1_543_714_304 - 151936 * 1536)],
    "overopt": [],
    "chat": [(LLAMA, 16 * 24 * (11 * 2048 + 3 * 8192))],
    "sft": [(LLAMA, 16 * 28 * (9 * 1536 + 2 * 256 + 3 * 8960))],
}


def config_of(name):
    return hf.AutoConfig.for_model(**PUBLISHED[name][1])


@pytest.fixture(autouse=True)
def _on_meta(monkeypatch, tmp_path):
    """Our own loading runs as on a machine with bfloat16. Only reading the weights is left out."""
    tokenizer = hf.AutoTokenizer.from_pretrained(fetch("tiny:llama"))

    def folder_of(name, check):
        if name not in PUBLISHED:
            return Path(name)
        for part in (config_of(name), tokenizer):
            part.save_pretrained(tmp_path / name)
        return tmp_path / name

    def from_pretrained(auto, folder, config, dtype, quantization_config, **_):
        with torch.device("meta"):
            model = auto.from_config(config, dtype=dtype)
        model.in_4_bits = quantization_config is not None
        new = {"score.weight"} & dict(model.named_parameters()).keys()
        return model, {"missing_keys": new}

    monkeypatch.setattr("rlhf_nb.models.loading.fetch", folder_of)
    monkeypatch.setattr("rlhf_nb.models.loading.usable_quantisation", lambda asked: asked)
    monkeypatch.setattr(hf, "BitsAndBytesConfig", dict)
    for auto in (hf.AutoModelForCausalLM, hf.AutoModelForSequenceClassification):
        monkeypatch.setattr(auto, "from_pretrained", classmethod(from_pretrained))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(Network, "autocast", lambda _: nullcontext())  # meta has none
    monkeypatch.setattr("rlhf_nb.recipes.building.memory_of", lambda _: 80 * 2**30)


def models_of(lesson, s):
    """The frozen models by their ids, with how each loads; and the copies that train."""
    frozen, trained, own = {}, [], loading(s, template="auto")
    if lesson == "relabel":
        trained.append(new_reward_model(s))
        return {s.model: (trained[0]._base, own)}, trained
    start = LanguageModel.load(s.model, own)
    frozen[s.model] = start, own
    if lesson == "ppo":
        adapter = s.model_copy(update={"lora_rank": 16})
        trained += [ActorCritic(trainable(start, s), start), new_reward_model(adapter)]
        scoring = Loading(s.reward_precision)
        frozen[f"{s.reward_base} as a reward"] = Classifier.untrained(s.model, scoring), scoring
    elif lesson == "vas":
        frozen[s.value_model] = (source := LanguageModel.load(s.value_model, own)), own
        trained.append(ValueModel.from_language_model(source, **lora_options(s)))
    elif lesson == "overopt":
        frozen[s.proxy_model] = Classifier.untrained(s.proxy_model, own), own
    else:
        trained.append(trainable(start, s))
    if s.model_dump().get("reward_model"):
        frozen[s.reward_model] = Classifier.load(s.reward_model, template="{reply}"), Loading()
    return frozen, trained


def bytes_of(net):
    """With NF4, each linear layer of the blocks takes 4.127 bits a weight, scales included."""
    layers = net.blocks.modules() if net.model.in_4_bits else ()
    packed = {id(layer.weight) for layer in layers if type(layer) is torch.nn.Linear}
    whole = torch.finfo(net.dtype).bits
    return sum(w.numel() * (4.127 if id(w) in packed else whole) for w in net.parameters()) / 8


def test_every_large_model_of_the_profile_is_here():
    tables = [lessons()[name].defaults({"profile": "full"}) for name in FULL]
    assert {table[key] for table in tables for key in MODELS if key in table} == {*PUBLISHED}


@pytest.mark.slow
@pytest.mark.parametrize("lesson", FULL)
def test_a_lessons_models_have_their_shapes_adapters_and_memory(lesson):
    s = resolve(lesson, {"profile": "full"})
    with torch.device("meta"):
        frozen, trained = models_of(lesson, s)
    assert frozen[s.model][0].codec.max_length == s.max_length  # so it has that many positions

    held = 0
    for name, (net, how) in frozen.items():
        name = name.removesuffix(" as a reward")
        published, scores = PUBLISHED[name][0], not isinstance(net, LanguageModel)
        if not scores or "reward" in name:  # the others have lost their output head
            assert sum(w.numel() for w in net.parameters()) == published, name
        estimate, _ = memory_needed(config_of(name), published, how, scores=scores)
        assert 1.15 < estimate / (size := bytes_of(net)) < 1.35, name
        if not scores and net.model.config.model_type != "gpt_neox":
            large = sum(w.numel() for w in net.blocks.parameters()) > 1e9
            assert net.dtype == (torch.bfloat16 if large else torch.float32), name
        held += size

    for model, (layers, count) in zip(trained, TRAINED[lesson], strict=True):
        weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        assert {m[1] for name in weights if (m := re.search(r"(\w+)\.lora_A", name))} == layers
        assert sum(w.numel() for w in weights.values()) == count
        assert {w.dtype for w in weights.values()} == {torch.float32}

    # Each weight that trains has a gradient and Adam's two moments, of 4 bytes each or of 1.
    count = TRAINED[lesson][0][1] if trained else 0
    held += count * (10 if "8bit" in s.optimiser else 16)
    row = f"| `{lesson}` | {count / 1e6:,.0f} | {held / 2**30:.0f} |"

    net = getattr(trained[0], "policy", trained[0]) if trained else frozen[s.model][0]
    width, vocab = net.model.config.hidden_size, net.model.config.vocab_size
    with torch.no_grad():
        net.float()  # in place of autocast
        states = net.read([[5] * s.max_length, [6] * 9], [8, 3])
        assert states.shape == (2, 8, width)
        if isinstance(net, LanguageModel):
            assert net.logits(states[0]).shape == (8, vocab)
        else:
            assert net.head(states[0]).shape == (8, 1)
    assert row in PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize(("lesson", "gpu", "needed"), [("dpo", 48, 57), ("grpo", 24, 26)])
def test_training_that_cannot_fit_is_refused_before_a_warm_start(
    lesson, gpu, needed, monkeypatch, tmp_path
):
    monkeypatch.setattr("rlhf_nb.recipes.building.memory_of", lambda _: gpu * 2**30)
    s = resolve(lesson, {"profile": "full"})
    run = SimpleNamespace(settings=s, folder=tmp_path)
    task = SimpleNamespace(demonstrations=[{}], prompt_format=("auto", ""), shipped=None)
    refusal = rf"needs about {needed}\.\d GB.* has {gpu}\.0 GB. Set lora_rank to 16"
    with torch.device("meta"):
        with pytest.raises(InputError, match=refusal):
            reference_for(run, task)
        start = LanguageModel.load(s.model, loading(s))
        with pytest.raises(InputError, match=refusal):
            trainable(start, s)
        assert "lora" in trainable(start, s.model_copy(update={"lora_rank": 16})).copy
