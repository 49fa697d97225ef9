"""Wrote `0.1.0/`: the release's names, notebooks, data and stored runs.

With this folder copied into a checkout of the release, 52bdb69, and from that checkout's root:

    OMP_NUM_THREADS=1 python -m tests.release.freeze

What it wrote is a record. If a test of it fails, mend the package, and do not freeze again.
"""

import ast
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_ASSETS_CACHE

import rlhf_nb
from rlhf_nb.records import read_jsonl
from rlhf_nb.records.labels import Labels
from rlhf_nb.runs.course import notebook_path
from rlhf_nb.runs.settings import LESSONS
from tests.batch.conftest import Course
from tests.release import stored, surface
from tests.release.stored import FROZEN

ROOT = Path(rlhf_nb.__file__).parents[1]
TABLE = {  # of docs/api.md
    "models.language": "LanguageModel",
    "models.classifier": "Classifier",
    "models.value": "ValueModel Guide",
    "models.actor_critic": "ActorCritic",
    "models.loading": "Loading",
    "models.samples": "Sampling Samples",
    "methods.sft": "sft",
    "methods.relabel": "relabel",
    "methods.ppo": "ppo PPOConfig",
    "methods.vas": "vas VASConfig",
    "methods.oaif": "oaif",
    "methods.best_of_n": "best_of_n",
    "runs.optimiser": "Optimiser",
}
# Low ranks keep the archive small. High rates make a loss depend on the update before it.
RUNS = {
    "evaluator": {"lora_rank": 2, "learning_rate": 1e-2, "plain_checkpoints": True},
    "relabel": {"steps": 4, "learning_rate": 2e-3},
    "ppo": {"hack_steps": 1, "plain_checkpoints": True},
    "vas": {"lora_rank": 2},
    "oaif": {"lora_rank": 2, "cold_steps": 1},
    "compare": {"best_of": [2]},
}
LABELS = [
    ("My parcel is late.", "I'm so sorry! Let me chase it.", "Wait.", False),
    ("Où est mon colis ? 📦", 'It left today.\nLook under "Orders".', "No idea.", False),
    ("Can I pay by card?", "Yes.", "You can.", True),
]


def write(name, content):
    text = json.dumps(content, indent=1, ensure_ascii=False)
    (FROZEN / name).write_text(text + "\n", encoding="utf-8")


def freeze_course():
    shutil.copytree(ROOT / "data", FROZEN / "data", dirs_exist_ok=True)
    (FROZEN / "notebooks").mkdir(exist_ok=True)
    for path in map(notebook_path, LESSONS):
        notebook = json.loads(path.read_text(encoding="utf-8"))
        for cell in notebook["cells"]:
            if cell["cell_type"] == "code":
                cell.update(outputs=[], execution_count=None)
        write(f"notebooks/{path.name}", notebook)


def freeze_names():
    names = {f"rlhf_nb.{module}:{name}" for module in TABLE for name in TABLE[module].split()}
    for module in ("rlhf_nb", "rlhf_nb.maths", "rlhf_nb.records", "rlhf_nb.rewards"):
        names |= {f"{module}:{name}" for name in surface.find(f"{module}:__all__")}
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    sources = re.findall(r"```python\n(.*?)```", page, flags=re.S)
    sources += [cell for lesson in LESSONS for cell in surface.code_cells(notebook_path(lesson))]
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rlhf_nb"):
            names |= {f"{node.module}:{alias.name}" for alias in node.names}
    found = {
        "names": {n: surface.describe(surface.find(n), imported=False) for n in sorted(names)},
        "settings": {lesson: surface.settings(kind) for lesson, kind in LESSONS.items()},
        "notebooks": {lesson: notebook_path(lesson).name for lesson in LESSONS},
        "commands": surface.commands(),
    }
    write("names.json", found)


def freeze_runs(root):
    os.environ["RLHF_NB_HEADLESS"] = "1"
    course, runs = Course(root), root / "runs"
    metrics = {lesson: course.run(lesson, **given).metrics for lesson, given in RUNS.items()}
    for *texts, tie in LABELS:
        Labels(runs / "labels.jsonl").put(*texts, tie=tie)
    stored.pack(runs, {"<RUNS>": runs, "<CACHE>": HF_ASSETS_CACHE})
    gave = {
        "headlines": {lesson: found["headline"] for lesson, found in metrics.items()},
        "outputs": {n: stored.outputs(kind, runs / n) for n, kind in stored.MODELS.items()},
        "relabelled": len(list(read_jsonl(runs / "relabel" / "relabelled.jsonl"))),
        "labels": list(read_jsonl(runs / "labels.jsonl")),
        "resumed": {},
    }
    for lesson in ("evaluator", "relabel", "ppo", "vas"):
        shutil.copytree(runs, root / lesson)
        done = len(metrics[lesson]["history"])
        given = RUNS[lesson] | {"resume": True, "steps": done + 3}
        history = course.run(lesson, lesson, **given).metrics["history"]
        gave["resumed"][lesson] = history[done:]
    course.close()
    write("gave.json", gave)


if __name__ == "__main__":
    FROZEN.mkdir(exist_ok=True)
    freeze_course()
    freeze_names()
    with tempfile.TemporaryDirectory() as scratch:
        freeze_runs(Path(scratch).resolve())
