"""A round of PPO, against the `PPOTrainer` of TRL 1.12.0."""

import subprocess
import sys

import torch
import transformers as hf
from torch import Tensor

from benchmarks.common import ROOT, Endless, Setup, Side, as_if_trained, long_texts, noise
from rlhf_nb.files import atomic
from rlhf_nb.maths import KLController
from rlhf_nb.methods.ppo import PPOConfig, ppo
from rlhf_nb.models.actor_critic import ActorCritic
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.loading import Loading
from rlhf_nb.models.samples import Sampling
from rlhf_nb.rewards.base import classifier_reward
from rlhf_nb.training.optimiser import Optimiser

ROLLOUTS, PROMPT, NEW, EPOCHS, TEMPERATURE = 32, 20, 20, 4, 0.7
CHECKED = 6  # reply tokens in the check
TRL = "1.12.0"


def _top_blocks(setup: Setup) -> int:
    return 1 if setup.tiny else 4


def ours(setup: Setup) -> Side:
    reference = setup.ours(PROMPT + NEW, Endless)
    agent = ActorCritic(reference.with_top_blocks(_top_blocks(setup)), reference)
    trainable = as_if_trained(agent.policy.model)
    _save_reward_model(setup)
    scorer = Classifier.load(setup.scratch / "reward", Loading("float32"), "{prompt} {reply}")
    optimiser = Optimiser(agent, 1e-5)
    sampling = Sampling(NEW, TEMPERATURE)
    config = PPOConfig(sampling, KLController(0.05), epochs=EPOCHS, value_weight=0.1)
    rows = [{"prompt": text} for text in long_texts(ROLLOUTS)]

    @torch.no_grad()
    def check() -> dict[str, Tensor]:
        # Drawn here, so that they carry the trunk's output. The peer reads the same tokens.
        samples = agent.policy.sample(rows[:2], Sampling(CHECKED, TEMPERATURE), seed=0)
        ids = [sample.prompt_ids + sample.reply_ids for sample in samples]
        torch.save(torch.tensor(ids), setup.scratch / "tokens.pt")
        return {
            "policy": agent.evaluate(samples, TEMPERATURE)[0],
            "reference": reference.logprobs(samples, TEMPERATURE),
            "scores": scorer.score_ids(ids),
            "trainable": trainable,
        }

    def run() -> int:
        stats = next(ppo(agent, classifier_reward(scorer), [rows], optimiser, config))
        return round(stats["length"] * ROLLOUTS)

    return Side(check, run)


def _save_reward_model(setup: Setup) -> None:
    """TRL's must share the policy's tokenizer. Five blocks cost about what pythia-70m does."""
    tokenizer = setup.codec(PROMPT + NEW).tokenizer
    blocks = 1 if setup.tiny else 5
    model = setup.plain(
        hf.AutoModelForSequenceClassification, num_labels=1, num_hidden_layers=blocks
    )
    model.score.weight.data = 0.02 * noise("score", model.score.weight.shape).to(setup.device)
    model.save_pretrained(setup.scratch / "reward")
    tokenizer.save_pretrained(setup.scratch / "reward")


def _use_old_trl() -> None:
    """Later versions have no PPO. This one is kept apart, and only this process imports it."""
    folder = ROOT / "build" / f"trl-{TRL}"
    if not folder.is_dir():
        print(f"Installing TRL {TRL} into {folder}.", flush=True)
        with atomic(folder) as draft:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", str(draft), f"trl=={TRL}"], check=True)
    sys.path.insert(0, str(folder))


def peer(setup: Setup) -> Side:
    _use_old_trl()
    import trl
    from datasets import Dataset
    from trl.experimental import ppo as theirs
    from trl.experimental.ppo.ppo_trainer import forward, get_reward, selective_log_softmax

    codec, policy, reference = setup.codec(PROMPT + NEW), setup.plain(), setup.plain()
    critic = setup.plain(hf.AutoModelForSequenceClassification, num_labels=1)
    scorer = hf.AutoModelForSequenceClassification.from_pretrained(setup.scratch / "reward")
    for model in (policy, critic):
        model.requires_grad_(False)
        model.model.layers[-_top_blocks(setup) :].requires_grad_(True)
        model.model.norm.requires_grad_(True)
    critic.score.requires_grad_(True)
    trainable = as_if_trained(policy)
    prompts = [codec.encode_prompt(text, NEW) for text in long_texts(ROLLOUTS)]
    config = theirs.PPOConfig(
        **setup.trainer_settings(ROLLOUTS, parts=4),
        total_episodes=ROLLOUTS,
        response_length=NEW,  # with no stop token, every reply is this long
        num_ppo_epochs=EPOCHS,
        temperature=TEMPERATURE,
        kl_coef=0.05,
        vf_coef=0.1,
        num_sample_generations=0,
    )
    dataset = Dataset.from_dict({"input_ids": prompts})
    trainer = theirs.PPOTrainer(config, codec.tokenizer, policy, reference, scorer, dataset, critic)
    trainer.remove_callback(hf.PrinterCallback)

    @torch.no_grad()
    def check() -> dict[str, Tensor]:
        ids = torch.load(setup.scratch / "tokens.pt", setup.device)
        no_pad = -1  # nothing here is padding, even a drawn EOS
        start = ids.shape[1] - CHECKED
        found = {"scores": get_reward(scorer, ids, no_pad, start)[1], "trainable": trainable}
        for name, model in (("policy", policy), ("reference", reference)):
            logits = forward(model, ids, no_pad).logits[:, start - 1 : -1]
            found[name] = selective_log_softmax(logits / TEMPERATURE, ids[:, start:])
        return found

    def run() -> int:
        trainer.train()
        return int(trainer.state.episode * NEW)

    return Side(check, run, f"PPOTrainer, TRL {trl.__version__}")
