"""Scoring preference pairs, against a plain loop over padded batches."""

import torch
import transformers as hf
from torch import Tensor

from benchmarks.common import HH, Setup, Side, all_pairs, desk_pairs, padded, source, spread
from rlhf_nb.maths import bradley_terry_loss
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.loading import Loading
from rlhf_nb.recipes.relabel.steps import verdicts_on
from rlhf_nb.records import Row

PAIRS, BATCH = 32, 4
LOADING = Loading("float32", max_length=560)


def _encode(model: Classifier, rows: list[Row]) -> list[list[list[int]]]:
    return [model.encode(row["prompt"], [row["chosen"], row["rejected"]])[0] for row in rows]


def _train_head(setup: Setup) -> None:
    """Only the head, and briefly: its quality does not change the cost of scoring."""
    name = "tiny:gpt_neox" if setup.tiny else "EleutherAI/pythia-70m-deduped"
    model = Classifier.untrained(name, LOADING)
    ids = [side for pair in _encode(model, desk_pairs()[:16]) for side in pair]
    with torch.no_grad():
        states = model.read(ids, [1] * len(ids))[:, 0]
    head = model.transformer.score
    adam = torch.optim.Adam(head.parameters(), 1e-3)
    for _ in range(10):
        bradley_terry_loss(*head(states).view(-1, 2).T).backward()
        adam.step()
        adam.zero_grad()
    model.save(setup.scratch / "reward")


def ours(setup: Setup) -> Side:
    _train_head(setup)
    model = Classifier.load(setup.scratch / "reward", LOADING)
    pairs = all_pairs()
    rows, more = spread(pairs, PAIRS), spread(pairs, 10 * PAIRS)
    tokens = {
        len(part): sum(len(ids) for pair in _encode(model, part) for ids in pair)
        for part in (rows, more)
    }

    def check() -> dict[str, Tensor]:
        verdicts = verdicts_on(model, rows[:BATCH])
        scores = [[v["score_chosen"], v["score_rejected"]] for v in verdicts]
        as_given = [s[::-1] if v["flipped"] else s for s, v in zip(scores, verdicts, strict=True)]
        return {"scores": torch.tensor(as_given)}

    return Side(
        check,
        lambda: tokens[len(verdicts_on(model, rows))],
        data=source(HH),
        tenfold=lambda: tokens[len(verdicts_on(model, more))],
    )


def peer(setup: Setup) -> Side:
    folder = setup.scratch / "reward"
    pairs = _encode(Classifier.load(folder, LOADING), spread(all_pairs(), PAIRS))
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    model.to(setup.device)

    @torch.no_grad()
    def score(batch: list[list[list[int]]]) -> Tensor:
        """One pass for the chosen sides, and one for the rejected."""
        pad = model.config.pad_token_id
        sides = (
            padded([pair[side] for pair in batch], pad, "right", setup.device) for side in (0, 1)
        )
        return torch.cat([model(**inputs, use_cache=False).logits for inputs in sides], dim=1)

    def run() -> int:
        for start in range(0, len(pairs), BATCH):
            score(pairs[start : start + BATCH])
        return sum(len(ids) for pair in pairs for ids in pair)

    return Side(lambda: {"scores": score(pairs[:BATCH])}, run, "padded batches of 4")
