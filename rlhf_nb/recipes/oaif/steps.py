"""Lesson 05's annotators and pairs, and its verdict by instruction."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from rlhf_nb.evaluation import Verdict
from rlhf_nb.maths import sequence_logprobs
from rlhf_nb.models import LanguageModel
from rlhf_nb.recipes.oaif import OAIF
from rlhf_nb.recipes.run import LessonRun
from rlhf_nb.recipes.scoring import training_reward
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.tasks.reverse_prompting import RULES, ReversePrompting

# One for each rule. None is a message of the desk, so no example answers a prompt.
EXAMPLES = (
    "My parcel is late again.",
    "The app logged me out.",
    "Where is my refund today?",
    "I was charged the wrong price.",
    "The room was very cold.",
    "Can I change my order?",
    "The driver never came here.",
    "I need a new card.",
)


def annotator_for(run: LessonRun[OAIF], rows: Sequence[Row]) -> Reward:
    """`reward`, else `reward_model`, else the similarity to the true instruction."""
    if run.settings.names_a_reward:
        return training_reward(run, rows, ranks=True)
    return ReversePrompting(run.settings).annotator(rows)


def model_annotator(model: LanguageModel) -> Reward:
    """log p(rewrite | worked examples, original, guess). It never sees the true instruction."""
    form = "Original: {}\nInstruction: {}\nRewrite:"
    examples = "".join(
        f"{form.format(text, instruction)} {rule(text)}\n\n"
        for text, (instruction, rule) in zip(EXAMPLES, RULES.items(), strict=True)
    )

    @torch.no_grad()
    def score(
        prompts: list[str], replies: list[str], original_text: list[str], rewritten_text: list[str]
    ) -> Tensor:
        asked = list(zip(original_text, replies, rewritten_text, strict=True))
        distinct = list(dict.fromkeys(asked))  # so that equal guesses tie exactly
        rows = [
            {"prompt": examples + form.format(original, guess), "reply": f" {rewrite}\n"}
            for original, guess, rewrite in distinct
        ]
        texts = model.encode(rows)
        before_end = texts.mask[:, 1:]  # the newline ends the rewrite, so the end token is left out
        likelihoods = sequence_logprobs(model.logprobs(texts)[:, :-1], before_end)
        return likelihoods[[distinct.index(each) for each in asked]]

    return Reward(score, "the rewrite's log-probability", [model.source])


def best_and_rest(
    scores: Float[Tensor, "prompt sample"],
) -> tuple[Int[Tensor, " pair"], Int[Tensor, " pair"]]:
    """Pair each prompt's best sample with every lower one, as indices into `scores.flatten()`."""
    prompt, lower = (scores < scores.amax(dim=1, keepdim=True)).nonzero().T
    first = prompt * scores.shape[1]
    return first + scores.argmax(dim=1)[prompt], first + lower


def by_instruction(
    before: Verdict, after: Verdict, measure: str
) -> dict[str, tuple[Tensor, Tensor, list[str]]]:
    """Scores before and after, with their prompts: for all rows, then for each of the rules."""
    rows = before.samples.rows
    groups = {rule: [i for i, row in enumerate(rows) if row.get("reply") == rule] for rule in RULES}
    return {
        name: (before.scores[measure][at], after.scores[measure][at], before.samples[at].prompts)
        for name, at in {"All": list(range(len(rows))), **groups}.items()
        if at
    }
