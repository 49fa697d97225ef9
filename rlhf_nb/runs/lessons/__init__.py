"""Every lesson, declared once. Its settings are in `schema.py`, and their values in `profiles/`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rlhf_nb.runs.lessons import schema


@dataclass(frozen=True)
class Lesson:
    name: str
    notebook: str
    settings: type[schema.Settings]
    needs: tuple[str, ...] = ()  # the lessons whose output it reads, by default
    stage: str | None = None  # the one that gives its result, unlike a warm start or demonstration
    result: str | None = None  # the folder, in its run, of the model that it leaves
    offers: str | None = None  # what the workbench gains from it
    policies: Mapping[str, str] = field(default_factory=dict)  # for the playground: stage -> label
    paths: tuple[str, ...] = ()  # the stages of which lesson 06 reads every checkpoint
    lasting: str | None = None  # with no `stage`, the one that more `steps` extend

    @property
    def main(self) -> str | None:
        return self.stage or self.lasting


_TABLE = (
    Lesson("foundations", "00_foundations.ipynb", schema.Settings),
    Lesson(
        "evaluator",
        "01_evaluator_sft.ipynb",
        schema.Evaluator,
        stage="evaluator",
        result="adapter",
        offers="the rubric reward",
    ),
    Lesson(
        "relabel",
        "02_reward_relabel.ipynb",
        schema.Relabel,
        result="reward_model",
        offers="the reward model and its scored pairs",
        lasting="reward_model",
    ),
    Lesson(
        "ppo",
        "03_bloom_ppo.ipynb",
        schema.PPO,
        needs=("relabel",),
        stage="ppo",
        result="policy",
        offers="PPO's policies",
        policies={"hacked": "PPO, hacked", "kl_alone": "PPO, KL alone", "ppo": "PPO"},
        paths=("hacked", "ppo"),
    ),
    Lesson(
        "vas",
        "04_tinyllama_vas.ipynb",
        schema.VAS,
        needs=("relabel",),
        stage="value_model",
        result="value_model",
        offers="steering and the microscope",
    ),
    Lesson(
        "oaif",
        "05_oaif_dpo.ipynb",
        schema.OAIF,
        stage="oaif",
        result="adapter",
        offers="the instruction guesser",
        policies={"oaif": "OAIF"},
    ),
    Lesson(
        "compare",
        "06_compare.ipynb",
        schema.Compare,
        needs=("ppo", "vas"),
        paths=("dpo", "sft"),
        lasting="dpo",
    ),
    Lesson("workbench", "workbench.ipynb", schema.Workbench),
)
LESSONS = {lesson.name: lesson for lesson in _TABLE}
COURSE = [name for name in LESSONS if name != "workbench"]  # what `rlhf-nb run` runs, in order
