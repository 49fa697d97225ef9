import math

import pytest
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from rlhf_nb.methods.oaif import oaif
from rlhf_nb.methods.sft import sft
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.loading import Loading
from rlhf_nb.models.samples import Sampling
from rlhf_nb.recipes.oaif.steps import best_and_rest
from rlhf_nb.rewards import Reward
from rlhf_nb.training.optimiser import Optimiser

SAMPLING = Sampling(8, temperature=0.9, top_p=0.9, top_k=50)


def test_a_fresh_adapter_starts_at_log_two_against_the_warm_start(base, rows, letters, tmp_path):
    warm, written = base.with_lora(2, 4), base.encode(rows)
    list(sft(warm, [rows] * 2, Optimiser(warm, 1e-2)))
    warm.save(tmp_path)
    reference = LanguageModel.load(tmp_path, Loading("float32"))
    policy = reference.with_lora(2, 4)
    history = list(oaif(policy, reference, letters, [rows] * 3, Optimiser(policy, 1e-2), SAMPLING))
    first = [history[0][name] for name in ("loss", "chosen_reward", "rejected_reward")]
    assert first == pytest.approx([math.log(2), 0, 0], abs=1e-5)
    ref = reference.logprobs(written)
    assert ref.allclose(warm.logprobs(written), atol=1e-4)
    assert not ref.allclose(base.logprobs(written), atol=1e-2)
    assert not ref.allclose(policy.logprobs(written), atol=1e-2)
    for group in (group for stats in history for group in stats["details"]["groups"]):
        rewards = group["rewards"]
        assert (rewards[group["chosen"]], rewards[group["rejected"]]) == (
            max(rewards),
            min(rewards),
        )


def test_the_loss_falls_on_separable_pairs(base, rows, letters, monkeypatch):
    policy, fixed = base.with_lora(2, 4), base.sample(rows, SAMPLING, 4, seed=0)
    monkeypatch.setattr(policy, "sample", lambda *_: fixed)
    *_, last = oaif(policy, base, letters, [rows] * 4, Optimiser(policy, 1e-2), SAMPLING)
    assert last["loss"] < math.log(2) - 0.01
    assert last["accuracy"] == 1


@pytest.mark.parametrize(
    ("sampling", "score"),
    [(SAMPLING, torch.ones), (Sampling(4, temperature=0), torch.rand)],
    ids=["equal scores", "equal replies"],
)
def test_ties_are_counted_and_teach_nothing(base, rows, sampling, score):
    policy, annotator = base.with_lora(2, 4), Reward(lambda p, r: score(len(r)))
    optimiser = Optimiser(policy, 1e-2, weight_decay=0.1)
    before = {name: weight.clone() for name, weight in optimiser.weights.items()}
    (stats,) = oaif(policy, base, annotator, [rows], optimiser, sampling)
    assert (stats["ties"], stats["loss"]) == (4, pytest.approx(math.log(2)))
    assert all(weight.equal(before[name]) for name, weight in optimiser.weights.items())


def test_a_prompt_with_several_pairs_is_no_tie_and_shows_them_all(base, rows):
    policy, scores = base.with_lora(2, 4), torch.tensor([0.0, 1, 0, 0] + [0] * 12)
    loop = (Reward(lambda p, r: scores), [rows], Optimiser(policy, 1e-2), SAMPLING)
    (stats,) = oaif(policy, base, *loop, pair=best_and_rest)
    group = stats["details"]["groups"][0]
    assert stats["ties"] == 3
    assert (group["chosen"], group["rejected"], group["also_rejected"]) == (1, 0, [2, 3])


def test_micro_batches_equal_one_batch(base, rows, letters, same_in_micro_batches):
    same_in_micro_batches(
        lambda: base.with_lora(2, 4),
        lambda policy, optimiser: oaif(policy, base, letters, [rows] * 2, optimiser, SAMPLING),
    )


def test_the_loss_is_that_of_trls_dpo_trainer(base, rows, monkeypatch, tmp_path):
    policy = base.with_top_blocks(1)
    list(sft(policy, [rows] * 2, Optimiser(policy, 1e-3)))
    both = base.encode([side for row in rows for side in (row, row | {"reply": "Not my problem."})])
    pairs = [
        {"prompt": base.codec.render(row["prompt"]).removeprefix("<s>")}
        | {"chosen": " " + row["reply"], "rejected": " Not my problem."}
        for row in rows
    ]
    trainer = DPOTrainer(
        policy.model,
        LanguageModel.load("tiny:llama", Loading("float32")).model,
        DPOConfig(tmp_path, beta=0.3, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=Dataset.from_list(pairs),
        processing_class=base.codec.tokenizer,
    )
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    monkeypatch.setattr(policy, "sample", lambda *_: both)
    annotator, optimiser = Reward(lambda p, r: [1, 0] * 4), Optimiser(policy, 0.0)
    (ours,) = oaif(
        policy, base, annotator, [rows], optimiser, SAMPLING, samples_per_prompt=2, beta=0.3
    )
    assert abs(ours["loss"] - math.log(2)) > 0.01
    assert ours["loss"] == pytest.approx(theirs.item(), abs=1e-4)
