"""Every lesson, declared once. Its settings are in `schema.py`, and their values in `profiles/`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rlhf_nb.runs.lessons import common, schema


@dataclass(frozen=True)
class Lesson:
    name: str
    notebook: str
    settings: type[common.Settings]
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
    Lesson("foundations", "00_foundations.ipynb", common.Settings),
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
        paths=("dpo", "sft", "offline_dpo", "grpo"),
        lasting="dpo",
    ),
    Lesson(
        "dpo",
        "07_offline_dpo.ipynb",
        schema.DPO,
        needs=("evaluator",),
        stage="dpo",
        result="adapter",
        offers="offline DPO's policies",
        policies={"dpo_alone": "DPO alone", "dpo": "offline DPO"},
    ),
    Lesson(
        "grpo",
        "08_grpo.ipynb",
        schema.GRPO,
        stage="grpo",
        result="adapter",
        offers="the policy that totals orders",
        policies={"grpo": "GRPO"},
    ),
    Lesson(
        "overopt",
        "09_overoptimisation.ipynb",
        schema.Overopt,
        result="reward_model",
        offers="a proxy, and best-of-N's picks",
        lasting="proxies",
    ),
    Lesson("clinic", "clinic.ipynb", common.Settings),
    Lesson("workbench", "workbench.ipynb", schema.Workbench),
)
LESSONS = {lesson.name: lesson for lesson in _TABLE}
EXTRAS = ("clinic", "workbench")  # they leave no run
COURSE = [name for name in LESSONS if name not in EXTRAS]  # what `rlhf-nb run` runs, in order
