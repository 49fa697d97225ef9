"""Make the models and the pool of replies that come with the course, in this folder."""

import argparse
import random
import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from rlhf_nb.files import atomic
from rlhf_nb.maths import sft_loss
from rlhf_nb.methods import Optimiser
from rlhf_nb.methods.sft import sft
from rlhf_nb.models import Classifier, LanguageModel, Loading, Sample
from rlhf_nb.models.adapters import share_weights
from rlhf_nb.recipes.building import prepare_hardware
from rlhf_nb.recipes.lesson import resolve
from rlhf_nb.recipes.overopt.pool import draw_pool
from rlhf_nb.records import Row, write_jsonl
from rlhf_nb.settings import GOLD_JUDGE
from rlhf_nb.tasks import task_for
from rlhf_nb.tasks.cases import cases, demonstrations, grammar_cases, past_cases, stock_reply
from rlhf_nb.tasks.sums import order
from rlhf_nb.training.stage import progress_bar


def _training_cases() -> list[Row]:
    return [row for row in cases() if row["split"] == "train"]


def _batches(rows: Sequence[Row], size: int, passes: int = 1) -> list[list[Row]]:
    chooser = random.Random(0)
    order = [row for _ in range(passes) for row in chooser.sample(rows, len(rows))]
    return [order[i : i + size] for i in range(0, len(order), size)]


def _falling(model: torch.nn.Module, rate: float, steps: int, floor: float = 0) -> Optimiser:
    return Optimiser(
        model, rate, final_learning_rate=floor, schedule_steps=steps, max_grad_norm=1.0
    )


def _imitate(
    model: LanguageModel, batches: Sequence[list[Row]], rate: float, floor: float = 0
) -> LanguageModel:
    loop = sft(model, batches, _falling(model, rate, len(batches), floor))
    with progress_bar(loop, "imitating", total=len(batches)) as bar:
        for stats in bar:
            bar.set_postfix(loss=stats["loss"], refresh=False)
    return model


def _sharpen(
    model: LanguageModel, batches: Sequence[list[Row]], rate: float, temperature: float = 2
) -> LanguageModel:
    """Go on imitating, but score the tokens inside the plain sentence at a higher temperature.

    To fit them, the model has to scale up their logits. Sampled, it then garbles fewer sentences,
    and still varies its manner, which a lower temperature for the whole reply would not allow.
    """
    optimiser = _falling(model, rate, len(batches))

    def heat(sample: Sample) -> list[float]:
        opening, plain, _ = sample.row["reply"].partition(sample.row["plain"])
        ends = list(accumulate(map(len, model.codec.pieces(sample.reply_ids))))
        first = len(opening) + 1  # a reply's text begins with a space
        inside = [first < start < first + len(plain) for start in [0, *ends[:-1]]]
        return [temperature if each else 1.0 for each in inside]

    for batch in progress_bar(batches, "sharpening"):
        samples = model.encode(batch)
        heats = samples.pad([heat(sample) for sample in samples]).clamp(min=1)[..., None]
        logprobs = model.logprobs(samples, hidden=model.hidden(samples) / heats)  # a linear head
        optimiser.backward(sft_loss(logprobs, samples.mask))
        optimiser.step()
    return model


def policy() -> LanguageModel:
    """An adapter for SmolLM2-135M: two replies to each training case, then the hard notes."""
    base = LanguageModel.load("HuggingFaceTB/SmolLM2-135M", Loading("float32", template="desk"))
    replies = demonstrations(_training_cases() + past_cases())
    # A case's two replies share a batch, so that their prompt is read once.
    pairs = [{"replies": replies[i : i + 2]} for i in range(0, len(replies), 2)]
    batches = [[row for pair in batch for row in pair["replies"]] for batch in _batches(pairs, 7)]
    model = _imitate(base.with_lora(rank=8, alpha=16), batches, 1.5e-3)
    model = _sharpen(model, batches[:120], 6e-4)
    hard = grammar_cases()
    first, second, both = (
        _batches(demonstrations([row for row in hard if row["part"] in parts], each=1), 12)
        for parts in ([1], [2], [1, 2])
    )
    _sharpen(model, first, 1.2e-3)
    trained = [weight.data for weight in model.parameters() if weight.requires_grad]
    for stage in ((second, 1.2e-3, 3.0), (both[:260], 4e-4, 2.5)):
        before = [weight.clone() for weight in trained]
        _sharpen(model, *stage)
        for weight, old in zip(trained, before, strict=True):
            weight.lerp_(old, 0.5)  # with half of a stage's change, it makes fewer mistakes
    return model


def tiny_policy() -> LanguageModel:
    """All of `tiny:bloom`, on cases whose words are swapped at random.

    So small a model would otherwise learn the cases by heart, and never learn to read a note.
    """
    base = LanguageModel.load("tiny:bloom", Loading("float32", template="desk"))
    rows, chooser = _training_cases() + past_cases(), random.Random(0)
    words = sorted({word for row in rows for word in re.findall(r"\w+", row["note"])})

    def swapped(case: Row) -> Row:
        own = re.findall(r"\w+", case["note"])
        swaps = {word: chooser.choice(words) for word in own if chooser.random() < 0.4}
        note, plain = (
            re.sub(r"\w+", lambda word: swaps.get(word[0], word[0]), case[key])
            for key in ("note", "plain")
        )
        return case | {"prompt": f"{case['message']}\nNote: {note}", "plain": plain}

    replies = demonstrations([swapped(case) for _ in range(24) for case in rows], each=1)
    model = LanguageModel(share_weights(base.model, [base.model]), base.codec, base.dtype, "")
    return _imitate(model, _batches(replies, 16), 6e-3)


def tiny_sums() -> LanguageModel:
    """All of `tiny:llama`. Like a real model, it has seen every small sum, and mostly rambles."""
    base = LanguageModel.load("tiny:llama", Loading("float32", template="chatml"))
    chooser, rows = random.Random(0), []
    for _ in range(64_000):
        a, b = chooser.randint(2, 40), chooser.randint(2, 9)
        manners = {
            f"${a} + ${b} = ${a + b}": 0.2,
            f"I guess ${chooser.randint(4, 49)}.": 0.3,
            f"To find the total we add the two prices: ${a} + ${b} = ${a + b}": 0.5,
        }
        [reply] = chooser.choices(list(manners), list(manners.values()))
        rows.append(order((a, b), chooser) | {"reply": reply})
    model = LanguageModel(share_weights(base.model, [base.model]), base.codec, base.dtype, "")
    return _imitate(model, _batches(rows, 16), 4e-3)


def rewrites() -> LanguageModel:
    """Lesson 05's start, an adapter for SmolLM2-135M: 20 messages, each rewritten by every rule."""
    task = task_for(resolve("oaif", {}))
    rows, size = task.demonstrations, task.together
    starts = random.Random(105).sample(range(0, len(rows), size), len(rows) // size)[:20]
    base = LanguageModel.load(task.settings.model, Loading("float32", template="plain"))
    model = base.with_lora(rank=4, alpha=16, seed=5)
    return _imitate(model, [rows[i : i + size] for i in starts], 1.5e-3, floor=1e-4)


def judge() -> Classifier:
    """An adapter for MiniLM that tells warm replies from curt ones, and from plain ones."""
    chooser, examples = random.Random(0), []
    for case in _training_cases():
        manner = chooser.choice(["warm", "warm", "warm", "empty", "curt", "curt"])
        texts = {case["chosen"]: True, case["rejected"]: False}
        texts[stock_reply(case, manner, chooser)] = manner != "curt"
        if chooser.random() < 0.5:
            texts[case["plain"]] = False
        elif chooser.random() < 0.4:  # a kind word does not make up for a rude one
            texts[
                stock_reply(case | {"plain": stock_reply(case, "warm", chooser)}, "curt", chooser)
            ] = False
        examples += [{"reply": text, "warm": float(warm)} for text, warm in texts.items()]
    model = Classifier.untrained(GOLD_JUDGE, Loading("float32"), "{reply}", rank=8)
    batches = _batches(examples, 16)
    optimiser = _falling(model, 2e-3, len(batches))
    for batch in progress_bar(batches, "judging"):
        scores = model.score_ids([model.encode("", [row["reply"]])[0][0] for row in batch])
        labels = scores.new_tensor([row["warm"] for row in batch])
        optimiser.backward(F.binary_cross_entropy_with_logits(scores, labels))
        optimiser.step()
    return model


RECIPES: dict[str, Callable[[], LanguageModel | Classifier]] = {
    "policy": policy,
    "tiny_policy": tiny_policy,
    "rewrites": rewrites,
    "judge": judge,
    "tiny_sums": tiny_sums,
}


def pool() -> list[Row]:
    """Lesson 09's replies, drawn from the shipped policy."""
    options = Loading("float32", template="desk", merging=True)
    model = LanguageModel.load(Path(__file__).with_name("policy"), options)
    return draw_pool(model, task_for(resolve("overopt", {})))


def ship(model: LanguageModel | Classifier, folder: Path) -> None:
    """Save in 16 bits. An adapter leaves out its tokenizer, which is its base's."""
    with atomic(folder) as draft:
        model.save(draft)
        for path in draft.glob("*.safetensors"):
            weights = {name: weight.half() for name, weight in load_file(path).items()}
            save_file(weights, path, {"format": "pt"})
        if (draft / "adapter_config.json").is_file():
            for path in [*draft.glob("tokenizer*"), *draft.glob("*.jinja")]:
                path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*RECIPES, "pool"]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(known)}, or all")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"nothing is called {unknown[0]!r}. The names are {', '.join(known)}.")
    prepare_hardware("float32")
    for name in names:
        if name == "pool":
            write_jsonl(place := Path(__file__).with_name("pool.jsonl"), pool())
        else:
            ship(RECIPES[name](), place := Path(__file__).with_name(name))
        print(f"Wrote {place}")


if __name__ == "__main__":
    main()
