"""Runs the real notebooks in this process, which spares each one a kernel's imports."""

import json
import subprocess
import sys

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.loading import Loading
from rlhf_nb.recipes.lesson import lessons, resolve
from rlhf_nb.recipes.run import LessonRun
from rlhf_nb.records import read_jsonl, write_jsonl
from rlhf_nb.runs import notebook
from rlhf_nb.tasks.cases import messages

BRIEF = {
    "profile": "tiny",
    "precision": "float32",
    "steps": 2,
    "batch_size": 4,
    "eval_size": 4,
    "eval_samples": 1,
    "max_new_tokens": 6,
    "warm_start_steps": 2,
    "hack_steps": 0,
    "cold_steps": 0,
    "ai_feedback": False,
    "value_samples": 16,
    "strengths": [1],
    "hard_steps": 0,
    "pass_prompts": 2,
    "pass_samples": 2,
    "label_prompts": 8,
    "pool_prompts": 4,
    "pool_size": 4,
    "labels": [8],
    "plain_checkpoints": False,
}


def brief(lesson):
    return {name: value for name, value in BRIEF.items() if name in lessons()[lesson].takes}


def begin(lesson, **given):
    """A lesson's run with no notebook, which can build on no other."""
    return LessonRun(lessons()[lesson], resolve(lesson, {"profile": "tiny"} | given), None)


class Notebook:
    """A lesson's code cells, with parameters injected as papermill does it."""

    def __init__(self, shell, lesson, parameters):
        self.shell, self.lesson = shell, lesson
        self.folder = parameters["output_dir"] / lesson
        cells = json.loads(lessons()[lesson].path.read_text(encoding="utf-8"))["cells"]
        self.cells = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        plain = json.loads(json.dumps(parameters, default=str))
        self.cells.insert(1, "# Parameters\n" + "".join(f"{k} = {v!r}\n" for k, v in plain.items()))

    def cell(self, holding):
        return next(cell for cell in self.cells if holding in cell)

    def execute(self, source):
        self.shell.run_cell(source, store_history=True).raise_error()

    def run(self, through=None):
        last = self.cells.index(self.cell(through)) if through else len(self.cells)
        for source in self.cells[: last + 1]:
            self.execute(source)
        return self

    def __getitem__(self, name):
        return self.shell.user_ns[name]

    def json(self, name):
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    def rows(self, name):
        return list(read_jsonl(self.folder / name))

    @property
    def metrics(self):
        return self.json("metrics.json")

    def outcome(self):
        """Everything that an interruption must not change."""
        stages = {path.stem: self.json(path) for path in self.folder.glob("training/*.json")}
        assert stages
        kept = {name: (stage["weights_sha256"], stage["history"]) for name, stage in stages.items()}
        rows = {path.name: self.rows(path) for path in self.folder.glob("*.jsonl")}
        return kept, rows, self.metrics["headline"]


class Course:
    def __init__(self, root):
        self.root, self.shell, self.started = root, None, []

    def open(self, lesson, into="runs", short=True, **given):
        """The lesson in a fresh shell. Unless told otherwise, it is as short as can be."""
        self.close()
        config = Config({"HistoryManager": {"enabled": False}})
        self.shell = InteractiveShell.instance(config=config, cache_size=0, colors="nocolor")
        self.shell.display_formatter.active_types = ["text/plain"]
        given = (brief(lesson) if short else {}) | {"output_dir": self.root / into} | given
        return Notebook(self.shell, lesson, given)

    def run(self, lesson, into="runs", **given):
        return self.open(lesson, into, **given).run()

    def close(self):
        while notebook._undo:
            notebook._undo.pop()()
        if self.shell:
            self.shell.cleanup()
            InteractiveShell.clear_instance()
            self.shell = None

    def start(self, lessons, into, *options, **given):
        """`rlhf-nb run` in a process of its own. `lessons` maps each to its own settings."""
        words = ["run", *lessons, "--output-dir", str(self.root / into), *options]
        for lesson, own in lessons.items():
            settings = json.dumps(brief(lesson) | given | own, default=str)
            words += ["-p", f"{lesson}.overrides", settings]
        with (self.root / "log.txt").open("wb") as log:
            command = [sys.executable, "-m", "rlhf_nb", *words]
            self.started.append(subprocess.Popen(command, stdout=log, stderr=log))
        return self.started[-1]

    @property
    def log(self):
        return (self.root / "log.txt").read_text(encoding="utf-8", errors="replace")

    def file(self, name, content):
        """Write text, or rows as JSON Lines."""
        path = self.root / name
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8")
        else:
            write_jsonl(path, content)
        return path


@pytest.fixture
def course(tmp_path, monkeypatch):
    monkeypatch.setenv("RLHF_NB_HEADLESS", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # equal weights are promised for equal threads
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    course = Course(tmp_path.resolve())
    yield course
    course.close()
    torch.set_num_threads(threads)
    torch.set_printoptions(profile="default")
    for process in course.started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def pairs():
    """The support desk as a user's own pairs."""
    return [
        {"id": i, **{key: row[key] for key in ("prompt", "chosen", "rejected")}}
        for i, row in enumerate(messages())
    ]


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    """A reward model with arbitrary tastes, for tests in which nothing has to be learnt."""
    model = Classifier.untrained("tiny:gpt_neox", Loading("float32"), "{reply}")
    torch.nn.init.normal_(model.model.score.weight, generator=torch.Generator().manual_seed(0))
    folder = tmp_path_factory.mktemp("reward_model")
    model.save(folder)
    return folder


@pytest.fixture
def length_reward(course):
    source = "def length(prompts, replies):\n    return [len(reply) / 10 for reply in replies]\n"
    return f"{course.file('rewards.py', source)}:length"
