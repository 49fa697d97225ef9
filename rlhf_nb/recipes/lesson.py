"""What a lesson is, and the way from its profile and a user's parameters to checked settings."""

import json
import os
import pkgutil
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlhf_nb.course import course_file, course_root, locate, moved_along, output_folder
from rlhf_nb.errors import InputError, explained, nearest
from rlhf_nb.settings import INPUTS, KEEPING, LENGTHS, Settings, Values, without
from rlhf_nb.training.history import changed, stored_settings, to_resume

MAY_CHANGE = (*LENGTHS, *KEEPING, "builds_on")  # on resuming
_HERE = Path(__file__).parent


@dataclass
class Lesson:
    """Each folder here declares one, as `LESSON`, and is named after it."""

    notebook: str
    settings: type[Settings]
    needs: tuple[str, ...] = ()  # the lessons whose output it reads, by default
    main: str | None = None  # the stage that gives its result, unlike a warm start or demonstration
    offers: str | None = None  # what the workbench gains from it
    policies: Mapping[str, str] = field(default_factory=dict)  # for the playground: stage -> label
    in_course: bool = True  # whether a plain `rlhf-nb run` runs it
    name: str = ""

    @property
    def path(self) -> Path:
        """Its notebook: the learner's copy if there is one, else the package's."""
        return course_file(Path("notebooks", self.notebook))

    @property
    def takes(self) -> set[str]:
        return self.settings.model_fields.keys() - {*self.settings.idle}

    def defaults(self, given: Values) -> Values:
        """The values of the profile in `given`, as they suit the rest of it."""
        kind, file = self.settings, _HERE / self.name / "profiles.toml"
        tables = tomllib.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
        profile = tables.get(given.get("profile", "laptop"), {})
        course = profile.pop("course", {})
        usual = {name: each.default for name, each in kind.model_fields.items()} | profile | course
        changes = {name: value for name, value in given.items() if value != usual.get(name)}
        if changes.get("data") or (usual.get("steps") and "steps" not in given):
            changes |= {k: given[k] for k in LENGTHS if k in given}  # else another holds
        return kind.adjusted(profile | (course if kind.keeps_its_task(changes) else {}), changes)

    def differences(self, settings: Values) -> Values:
        """Those of a run's settings, as JSON, that are not its profile's and task's defaults."""
        deciding = "profile", "data", "eval_data", "reward", "reward_model", "annotator"
        usual = {name: self.settings.model_fields[name].default for name in self.takes}
        usual |= self.defaults({k: settings[k] for k in deciding if settings.get(k)})
        usual = json.loads(json.dumps(usual, default=str))
        shown = without(settings, "profile", "output_dir", "resume", "accept_changes")
        return {name: value for name, value in shown.items() if usual.get(name, value) != value}

    def chosen(self, given: Mapping[str, Any]) -> Values:
        """The settings that the user gave, `overrides` among them, and `output_dir`."""
        values = {name: value for name, value in given.items() if value is not None}
        values = _overrides(self.name, values.pop("overrides", {})) | values
        for name in sorted(values.keys() - self.takes):
            close = nearest(name, [*self.takes, "overrides"])
            raise InputError(f"{self.name} has no setting {name!r}. Did you mean {close!r}?")
        values = {name: self._parsed(name, value) for name, value in values.items()}
        usual = course_root() / "runs" / str(values.get("profile", "laptop"))
        return values | {"output_dir": output_folder(values.get("output_dir") or usual)}

    def stored(self, chosen: Values) -> Values:
        """The settings of the run that is to be resumed, if there is one."""
        folder = chosen["output_dir"] / self.name
        free = [*MAY_CHANGE, *chosen.get("accept_changes", ())]

        def fits(was: Values) -> bool:
            with suppress(InputError):
                return not changed(was, self.checked(was | chosen).model_dump(mode="json"), free)
            return False

        if chosen.get("resume") is not True or not (found := to_resume(folder, fits)):
            return {}
        was = without(stored_settings(found), "accept_changes")  # which held for one change
        if any(map(chosen.get, ("steps", "passes", "examples"))):  # a new length outranks the old
            was = without(was, "steps", "minutes")
        if newer := sorted(was.keys() - self.settings.model_fields.keys()):
            raise InputError(f"The stored run has the setting {newer[0]}. Upgrade to resume it.")
        unsafe = {
            n for n in ("reward", "judge") if re.search(r"\.(py:\w+|toml)$", was.get(n) or "", re.I)
        }
        unsafe |= {name for name in ("trust_remote_code", "push_to") if was.get(name)}
        for name in sorted(unsafe - chosen.keys()):
            raise InputError(
                f"To resume, give {name} again: it was {was[name]!r}. A stored run never decides "
                "by itself that code is run, or that anything is sent."
            )
        for name in was.keys() & INPUTS - chosen.keys():
            was[name] = self._parsed(name, moved_along(was[name], was["output_dir"], folder.parent))
        return was

    def checked(self, values: Values) -> Any:
        try:
            return self.settings(**values)
        except ValidationError as error:
            rule = error.errors()[0].get("ctx", {}).get("error")  # from a validator
            raise rule or InputError(" ".join(map(_explain, error.errors()))) from None

    def _parsed(self, name: str, value: Any) -> Any:
        """Undo what a command line does to a value, and make local paths absolute."""
        value = str(value) if isinstance(value, Path) else value
        if value in (None, "null", "None"):
            return None
        takes: Any = self.settings.model_fields[name].annotation
        if isinstance(value, bool) and takes not in (bool, bool | None):
            raise InputError(f"{name} cannot be {value}: it is not a switch.")
        many = re.search(r"\b(list|tuple)\[", str(takes))
        if isinstance(value, str) and ("dict[" in str(takes) or (many and value.startswith("["))):
            value = _json(name, value)
        elif many and isinstance(value, str) and name != "stop" and not os.path.exists(value):
            value = [part.strip() for part in value.split(",")]
        elif many and not isinstance(value, list | tuple):
            value = [value]
        if name in INPUTS:
            return [locate(name, v) for v in value] if many else locate(name, value)
        with suppress(ValidationError):  # which `checked` explains
            return value if name == "output_dir" else TypeAdapter(takes).validate_python(value)
        return value


@cache
def lessons() -> dict[str, Lesson]:
    """Every lesson by its short name, in the order of the notebooks."""
    found = []
    for package in (each for each in pkgutil.iter_modules([str(_HERE)]) if each.ispkg):
        found.append(import_module(f"rlhf_nb.recipes.{package.name}").LESSON)
        found[-1].name = package.name
    return {each.name: each for each in sorted(found, key=lambda each: each.notebook)}


def lesson_named(name: str) -> Lesson:
    if name not in lessons():
        raise InputError(
            f"There is no lesson {name!r}. Did you mean {nearest(name, lessons())!r}? "
            f"The names are {', '.join(lessons())}."
        )
    return lessons()[name]


def resolve(name: str, given: Mapping[str, Any]) -> Any:
    """A lesson's settings. None leaves a setting at its default; the text `null` unsets it.

    On resuming, the defaults are the stored run's settings, whatever the profile says by now.
    """
    values = (lesson := lesson_named(name)).chosen(given)
    return lesson.checked((lesson.stored(values) or lesson.defaults(values)) | values)


def _overrides(lesson: str, overrides: Any) -> Values:
    """`{"beta": 0.1}`, `{"ppo.beta": 0.1}` and `{"ppo": {"beta": 0.1}}` all set PPO's beta."""
    if isinstance(overrides, str):
        overrides = _json("overrides", overrides)
    if not isinstance(overrides, Mapping):
        raise InputError('overrides must be a JSON object, such as {"beta": 0.1}.')
    flat: dict[Any, Any] = {}
    for key, value in overrides.items():
        nested = key in lessons() and isinstance(value, Mapping)
        flat |= {f"{key}.{k}": v for k, v in value.items()} if nested else {str(key): value}
    valid = [f"{name}.{setting}" for name, each in lessons().items() for setting in each.takes]
    for key in (key for key in flat if "." in key and key not in valid):
        raise InputError(f"There is no setting {key!r}. Did you mean {nearest(key, valid)!r}?")
    mine = {key.removeprefix(f"{lesson}."): value for key, value in flat.items()}
    return {key: value for key, value in mine.items() if "." not in key}


def _json(name: str, text: str) -> Any:
    with explained(f"{name} is not valid JSON", ValueError, remedy=f"It reads: {text}"):
        return json.loads(text)


def _explain(error: Any) -> str:
    name, text = error["loc"][0], f"{error['msg'][0].lower()}{error['msg'][1:]}"
    message = f"{name} cannot be {error['input']!r}: {text}."
    if error["type"] == "literal_error":
        options = re.findall(r"'(\w+)'", error["ctx"]["expected"])
        message += f" Did you mean {nearest(str(error['input']), options)!r}?"
    return message
