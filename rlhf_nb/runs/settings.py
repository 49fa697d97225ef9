"""From a profile and a user's parameters to checked settings."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlhf_nb.errors import InputError, explained, nearest
from rlhf_nb.runs.course import course_root
from rlhf_nb.runs.lessons import LESSONS, common, schema
from rlhf_nb.runs.lessons.common import Settings
from rlhf_nb.runs.paths import locate, moved_along, output_folder
from rlhf_nb.runs.storage.history import changed, stored_settings, to_resume

GOLD_MODELS = {
    "warmth": "sentence-transformers/all-MiniLM-L6-v2",  # under the adapter in data/desk/judge
    "relevance": "sentence-transformers/all-MiniLM-L6-v2",
}

_LEAVE_THE_REWRITES = "data", "eval_data", "reward", "reward_model"
_PATHS = {*common.INPUTS, "embedder"}


def profile_defaults(profile: str, lesson: str) -> dict[str, Any]:
    """The profile's `all` table, for the names that this lesson takes, under its own table."""
    return _for_lesson(_tables(profile), lesson)


def _for_lesson(tables: Mapping[str, Any], lesson: str) -> dict[str, Any]:
    common = {
        k: v for k, v in tables.get("all", {}).items() if k in LESSONS[lesson].settings.model_fields
    }
    return common | tables.get(lesson, {})


def _tables(profile: str) -> dict[str, Any]:
    folder = Path(schema.__file__).with_name("profiles")
    names = [path.stem for path in folder.glob("*.toml")]
    if profile not in names:
        raise InputError(
            f"There is no profile {profile!r}. Did you mean {nearest(str(profile), names)!r}?"
        )
    return tomllib.loads((folder / f"{profile}.toml").read_text(encoding="utf-8"))


def profile_models(profile: str) -> list[str]:
    """The Hub models that the profile's lessons load."""
    tables = [profile_defaults(profile, lesson) for lesson in LESSONS]
    names = [table[key] for table in tables for key in (*common.MODELS, "embedder") if key in table]
    if any(table.get("gold") == "models" for table in tables):
        names += GOLD_MODELS.values()
    return [name for name in dict.fromkeys(names) if "/" in name]


def resolve(lesson: str, given: Mapping[str, Any]) -> Any:
    """The lesson's settings. None leaves a setting at its default; the text `null` unsets it.

    On resuming, the defaults are the stored run's settings, whatever the profile says by now.
    """
    values = chosen(lesson, given)
    defaults = stored(lesson, values) or _defaults(values.get("profile", "laptop"), lesson, values)
    return _checked(LESSONS[lesson].settings, defaults | values)


def chosen(lesson: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user gave, `overrides` among them, and `output_dir`."""
    kind = LESSONS[lesson].settings
    values = {name: value for name, value in given.items() if value is not None}
    values = _overrides(lesson, values.pop("overrides", {})) | values
    for name in sorted(values.keys() - kind.model_fields.keys()):
        close = nearest(name, [*kind.model_fields, "overrides"])
        raise InputError(f"{lesson} has no setting {name!r}. Did you mean {close!r}?")
    values = {name: _parse(lesson, name, value) for name, value in values.items()}
    if values.get("output_dir") in (None, ""):
        values["output_dir"] = course_root() / "runs" / values.get("profile", "laptop")
    return values | {"output_dir": output_folder(str(values["output_dir"]))}


def differences(lesson: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's settings, as JSON, that are not its profile's defaults."""
    deciding = (*_LEAVE_THE_REWRITES, "annotator") if lesson == "oaif" else ("data", "desk")
    task = {name: settings[name] for name in deciding if settings.get(name)}
    usual = _defaults(settings.get("profile", "laptop"), lesson, task)
    fields = LESSONS[lesson].settings.model_fields
    usual = {name: field.default for name, field in fields.items()} | usual
    unshown = "profile", "output_dir", "resume", "accept_changes"
    return {
        name: value
        for name, value in settings.items()
        if name in usual and name not in unshown
        if value != (list(usual[name]) if isinstance(usual[name], tuple) else usual[name])
    }


def _checked(kind: type[Settings], values: Mapping[str, Any]) -> Any:
    try:
        return kind(**values)
    except ValidationError as error:
        rule = error.errors()[0].get("ctx", {}).get("error")  # from a validator
        raise rule or InputError(" ".join(map(_explain, error.errors()))) from None


def stored(lesson: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the run that is to be resumed, if there is one. `given` is from `chosen`."""
    kind, folder = LESSONS[lesson].settings, given["output_dir"] / lesson
    asked = {name: value for name, value in given.items() if name in ("resume", "output_dir")}

    def fits(was: dict[str, Any]) -> bool:
        with suppress(InputError):
            return not changed(was, _checked(kind, was | dict(given)).model_dump(mode="json"))
        return False

    if not (_checked(common.Resumable, asked).resume and (found := to_resume(folder, fits))):
        return {}
    was = stored_settings(found)
    was.pop("accept_changes", None)  # it held for one change
    if any(given.get(length) for length in ("passes", "examples")):  # which `steps` would outrank
        was.pop("steps", None)
    if newer := sorted(was.keys() - kind.model_fields.keys()):
        raise InputError(
            f"The stored run has the setting {newer[0]}. Upgrade rlhf-nb to resume it."
        )
    for name in was.keys() & _PATHS - given.keys():
        was[name] = _parse(lesson, name, moved_along(was[name], was["output_dir"], folder.parent))
    return was


def _defaults(profile: str, lesson: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The profile's defaults, less those that the user's settings make wrong."""
    defaults = profile_defaults(profile, lesson)
    both = defaults | dict(given)
    if both.get("data") and str(given.get("max_new_tokens")).isdigit():  # until the data is seen
        defaults["max_length"] = max(
            defaults.get("max_length", 256), 2 * int(given["max_new_tokens"])
        )
    if task := _own_task(lesson, both):
        defaults |= _for_lesson(_tables(profile).get(task, {}), lesson)
        usual = {
            k: field.default for k, field in LESSONS[lesson].settings.model_fields.items()
        } | defaults
        if any(k.startswith("warm_start_") and given[k] != usual[k] for k in given):
            defaults["warm_start"] = True  # or the shipped start would make them idle
    void = LESSONS[lesson].settings.voided(given)
    if os.path.isfile(f"{given.get('reward_model')}/reward_model.json"):  # it knows its template
        void.add("reward_template")
    return {name: value for name, value in defaults.items() if name not in void}


def _own_task(lesson: str, settings: Mapping[str, Any]) -> str | None:
    """Which of the course's tasks is run, if a profile may hold tables for it."""
    if lesson == "oaif" and settings.get("annotator") == "choice":
        return None if any(map(settings.get, _LEAVE_THE_REWRITES)) else "rewrites"
    return "cases" if settings.get("desk") == "cases" and not settings.get("data") else None


def _overrides(lesson: str, overrides: Any) -> dict[str, Any]:
    """`{"beta": 0.1}`, `{"ppo.beta": 0.1}` and `{"ppo": {"beta": 0.1}}` all set PPO's beta."""
    if isinstance(overrides, str):
        overrides = _json("overrides", overrides)
    if not isinstance(overrides, Mapping):
        raise InputError('overrides must be a JSON object, such as {"beta": 0.1}.')
    flat: dict[Any, Any] = {}
    for key, value in overrides.items():
        nested = key in LESSONS and isinstance(value, Mapping)
        flat |= {f"{key}.{k}": v for k, v in value.items()} if nested else {key: value}
    mine = {}
    for key, value in flat.items():
        owner, _, name = str(key).rpartition(".")
        valid = [
            f"{n}.{field}" for n, each in LESSONS.items() for field in each.settings.model_fields
        ]
        if owner and key not in valid:
            close = nearest(str(key), valid)
            raise InputError(f"There is no setting {key!r}. Did you mean {close!r}?")
        if owner in ("", lesson):
            mine[name] = value
    return mine


def _json(name: str, text: str) -> Any:
    with explained(f"{name} is not valid JSON", ValueError, remedy=f"It reads: {text}"):
        return json.loads(text)


def _parse(lesson: str, name: str, value: Any) -> Any:
    """Undo what a command line does to a value, and make local paths absolute."""
    value = str(value) if isinstance(value, Path) else value
    if value in (None, "null", "None"):
        return None
    takes = LESSONS[lesson].settings.model_fields[name].annotation
    if isinstance(value, bool) and takes not in (bool, bool | None):
        raise InputError(f"{name} cannot be {value}: it is not a switch.")
    many = re.search(r"\b(list|tuple)\[", str(takes))
    if isinstance(value, str) and ("dict[" in str(takes) or (many and value.startswith("["))):
        value = _json(name, value)
    elif many and isinstance(value, str) and name != "stop" and not os.path.exists(value):
        value = [part.strip() for part in value.split(",")]
    elif many and not isinstance(value, list | tuple):
        value = [value]
    if name in _PATHS:
        return [locate(name, v) for v in value] if many else locate(name, value)
    return value


def _explain(error: Any) -> str:
    name, text = error["loc"][0], f"{error['msg'][0].lower()}{error['msg'][1:]}"
    message = f"{name} cannot be {error['input']!r}: {text}."
    if error["type"] == "literal_error":
        options = re.findall(r"'(\w+)'", error["ctx"]["expected"])
        message += f" Did you mean {nearest(str(error['input']), options)!r}?"
    return message
