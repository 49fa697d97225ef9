"""Every import, call, setting and command line that fitted the release still fits."""

import json
from pathlib import Path

import pytest

from rlhf_nb import InputError
from rlhf_nb._arguments import parse
from rlhf_nb.runs.course import notebook_path
from rlhf_nb.runs.lessons import LESSONS
from tests.release import surface
from tests.release.stored import FROZEN

RELEASED = json.loads((FROZEN / "names.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("module", sorted({name.split(":")[0] for name in RELEASED["names"]}))
def test_released_names_import_and_take_the_calls_that_they_took(module):
    faults = [
        fault
        for name, was in RELEASED["names"].items()
        if name.startswith(f"{module}:")
        for fault in surface.faults(was, surface.describe(surface.find(name)), name)
    ]
    assert faults == []


def test_an_input_error_is_still_a_value_error():
    assert issubclass(InputError, ValueError)


@pytest.mark.parametrize("lesson", RELEASED["settings"])
def test_released_settings_and_their_choices_remain(lesson):
    was, now = RELEASED["settings"][lesson], surface.settings(LESSONS[lesson].settings)
    assert was.keys() <= now.keys()
    for name, choices in was.items():
        assert not now[name] or (choices and set(choices) <= set(now[name])), name


@pytest.mark.parametrize(("lesson", "file"), RELEASED["notebooks"].items())
def test_each_notebook_keeps_its_file_name_and_parameters(lesson, file):
    assert notebook_path(lesson).name == file
    was = surface.notebook_parameters(FROZEN / "notebooks" / file)
    assert was and was.items() <= surface.notebook_parameters(notebook_path(lesson)).items()


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_released_commands_take_their_arguments_and_require_no_new_one(command):
    was, now = RELEASED["commands"][command], surface.commands()[command]
    assert {name: now.get(name) for name in was} == was
    assert [name for name in now.keys() - was.keys() if now[name]["required"]] == []


def test_settings_on_a_command_line_and_jupyters_arguments_pass_through():
    options = parse("run ppo vas --profile tiny -p ppo.beta 0.1 -p strength -1e-5".split())
    assert options.lessons == ["ppo", "vas"]
    assert options.given == {"profile": "tiny", "ppo.beta": "0.1", "strength": "-1e-5"}
    assert parse(["lab", "--no-browser"]).jupyter == ["--no-browser"]
    options = parse(["export", "from", "to"])
    assert (options.run, options.target) == (Path("from"), Path("to"))


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, new=0, *, newer=0, c=2: 0, True),
        (lambda a, b=1, c=2, **more: 0, True),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, new: 0, False),
        (lambda a, b=3, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda renamed, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_the_comparison_allows_only_changes_that_keep_every_call(now, fits):
    was = surface.describe(lambda a, b=1, *, c=2: 0)
    assert (not list(surface.faults(was, surface.describe(now), "f"))) == fits
