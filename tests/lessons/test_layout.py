"""The package's rooms, its public names, and the one record of each lesson."""

import ast
import os
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import rlhf_nb
from rlhf_nb import settings
from rlhf_nb.recipes.compare.steps import _MUST_AGREE
from rlhf_nb.recipes.lesson import MAY_CHANGE, lessons
from rlhf_nb.recipes.starting_policy import _RECIPE
from rlhf_nb.runs.cells import Notebook

PACKAGE = Path(rlhf_nb.__file__).parent
API = (PACKAGE.parent / "docs" / "api.md").read_text(encoding="utf-8")
LIBRARY = [
    {"errors"},
    {"files", "notices"},
    {"bases", "spreadsheet"},
    {"maths", "records"},
    *({room} for room in "training models rewards methods evaluation views".split()),
]
COURSE = [
    *({room} for room in "course settings tasks teaching recipes runs".split()),
    {"doctor", "publishing", "_arguments"},
    {"cli"},
    {"__main__"},
]
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(source, types=True):
    """Each (module, name) taken from the package, inside functions too."""
    nodes = [ast.parse(source)]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would hide from these tests"
            if node.module.startswith("rlhf_nb"):
                yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("rlhf_nb") for alias in node.names)
        elif types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            nodes += ast.iter_child_nodes(node)


def graph(types):
    return {
        name: {
            f"{module}.{item}" if f"{module}.{item}" in FILES else module
            for module, item in imports(path.read_text(encoding="utf-8"), types)
        }
        - {"rlhf_nb"}
        for name, path in FILES.items()
        if name != "rlhf_nb"
    }


def test_imports_point_down_so_the_library_knows_nothing_of_the_course():
    level = {room: i for i, rooms in enumerate(LIBRARY + COURSE) for room in rooms}
    upwards = [
        (name, other)
        for name, others in graph(types=True).items()
        for other in others
        for ours, theirs in [(name.split(".")[1], other.split(".")[1])]
        if ours != theirs and level[theirs] >= level[ours]
    ]
    assert upwards == []


def test_no_modules_import_each_other_in_a_circle():
    modules = graph(types=False)
    assert set(TopologicalSorter(modules).static_order()) >= modules.keys()


def listed():
    """The names on the API page, by module."""
    rows = re.findall(r"^\| `(rlhf_nb[\w.]*)` \| ([^|]+) \|", API, re.M)
    return [(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)]


def test_every_listed_name_exists_and_every_exported_one_is_listed():
    for module, name in listed():
        exec(f"from {module} import {name}", {})
    for module in ("rlhf_nb.maths", "rlhf_nb.records", "rlhf_nb.rewards"):
        passed_on = imports(FILES[module].read_text(encoding="utf-8"))
        assert {(module, name) for _, name in passed_on} <= set(listed())


@pytest.mark.parametrize("lesson", lessons())
def test_a_notebook_imports_only_listed_names_and_the_lessons_glue(lesson):
    used = set(imports(Notebook.named(lesson).code))
    glue = {each for each in used if each[0].startswith(("rlhf_nb.recipes", "rlhf_nb.tasks"))}
    assert used and used - glue <= set(listed())
    for module, name in glue:
        exec(f"from {module} import {name}", {})


def test_every_notebook_has_its_record():
    assert {p.name for p in lessons()["ppo"].path.parent.glob("*.ipynb")} == {
        lesson.notebook for lesson in lessons().values()
    }


def test_a_lesson_needs_only_earlier_ones():
    for position, lesson in enumerate(lessons().values()):
        assert set(lesson.needs) <= set(list(lessons())[:position])


def test_the_lists_of_settings_name_settings():
    known = {name for lesson in lessons().values() for name in lesson.settings.model_fields}
    voids = {name for key, names in settings._DROPS.items() for name in (key, *names)}
    assert {*settings.INPUTS, *voids} <= known
    assert {name for name in known if name.endswith(("data", "model"))} <= {*settings.INPUTS}
    assert {*_RECIPE, *MAY_CHANGE, *_MUST_AGREE} <= known
    for lesson in lessons().values():
        assert {*lesson.settings.idle} <= lesson.settings.model_fields.keys()


DROPPED_IN = """\
from rlhf_nb.recipes.lesson import Lesson
from rlhf_nb.settings import Positive, Training

class Kto(Training):
    kappa: Positive = 1

LESSON = Lesson("99_kto.ipynb", Kto)
"""
CHECK = """\
import sys
from rlhf_nb.runs.cells import Notebook
from rlhf_nb.runs.plan import distribute, in_order

assert in_order([])[-1] == "kto" and Notebook.named("kto").cells == []
assert distribute(in_order([]), {"kappa": "3"})["kto"] == {"kappa": "3"}
assert Notebook.named("kto").settings({"profile": "tiny"})["kappa"] == 2
for name in in_order([]):
    Notebook.named(name).settings({"profile": "tiny"})
assert "torch" not in sys.modules
"""


def test_a_new_lesson_is_one_folder_and_one_notebook_and_settings_need_no_torch(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "rlhf_nb", ignore=shutil.ignore_patterns("_course"))
    shutil.copytree(lessons()["ppo"].path.parent, tmp_path / "notebooks")
    (tmp_path / "notebooks" / "99_kto.ipynb").write_text('{"cells": []}', "utf-8")
    (folder := tmp_path / "rlhf_nb" / "recipes" / "kto").mkdir()
    (folder / "__init__.py").write_text(DROPPED_IN, "utf-8")
    (folder / "profiles.toml").write_text('[tiny]\nmodel = "tiny:llama"\nkappa = 2\n', "utf-8")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", CHECK], cwd=tmp_path, env=env, check=True)
