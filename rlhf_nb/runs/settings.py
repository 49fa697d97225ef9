"""From a profile and a user's parameters to checked settings."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlhf_nb.errors import InputError, nearest
from rlhf_nb.runs import schema
from rlhf_nb.runs.course import course_root
from rlhf_nb.runs.schema import Settings

LESSONS: dict[str, type[Settings]] = {
    "foundations": Settings,
    "evaluator": schema.Evaluator,
    "relabel": schema.Relabel,
    "ppo": schema.PPO,
    "vas": schema.VAS,
    "oaif": schema.OAIF,
    "compare": schema.Compare,
    "workbench": schema.Workbench,
}
GOLD_MODELS = {
    "warmth": "google/flan-t5-base",
    "relevance": "sentence-transformers/all-MiniLM-L6-v2",
}

_MODELS = ("model", "reward_model", "reward_base", "value_model", "evaluator", "embedder")
_PATHS = (*_MODELS, "data", "eval_data", "reward", "judge")
_LISTS = ("data_weights", "lora_targets", "stop", "strengths", "best_of", "adam_betas")
_OF_THE_DATA = ("split", "eval_data", "eval_split", "data_weights", "columns")


def profile_defaults(profile: str, lesson: str) -> dict[str, Any]:
    """The profile's `all` table, for the names that this lesson takes, under its own table."""
    folder = Path(__file__).with_name("profiles")
    names = [path.stem for path in folder.glob("*.toml")]
    if profile not in names:
        raise InputError(
            f"There is no profile {profile!r}. Did you mean {nearest(str(profile), names)!r}?"
        )
    tables = tomllib.loads((folder / f"{profile}.toml").read_text(encoding="utf-8"))
    common = {k: v for k, v in tables["all"].items() if k in LESSONS[lesson].model_fields}
    return common | tables.get(lesson, {})


def profile_models(profile: str) -> list[str]:
    """The Hub models that the profile's lessons load."""
    tables = [profile_defaults(profile, lesson) for lesson in LESSONS]
    names = [table[key] for table in tables for key in _MODELS if key in table]
    if any(table.get("gold") == "models" for table in tables):
        names += GOLD_MODELS.values()
    return [name for name in dict.fromkeys(names) if "/" in name]


def resolve(lesson: str, given: Mapping[str, Any]) -> Any:
    """The lesson's settings. None leaves a setting at its default; the text `null` unsets it."""
    kind = LESSONS[lesson]
    values = {name: value for name, value in given.items() if value is not None}
    values = _overrides(lesson, values.pop("overrides", {})) | values
    for name in values.keys() - kind.model_fields.keys():
        close = nearest(name, kind.model_fields)
        raise InputError(f"{lesson} has no setting {name!r}. Did you mean {close!r}?")
    values = {name: _parse(lesson, name, value) for name, value in values.items()}
    profile = values.get("profile", "laptop")
    defaults = profile_defaults(profile, lesson) | {"output_dir": course_root() / "runs" / profile}
    if "data" in values:  # these describe the profile's data, not the user's
        defaults = {k: v for k, v in defaults.items() if k not in _OF_THE_DATA}
    if values.get("passes") or values.get("examples"):
        defaults.pop("steps", None)
    if values.get("beta") in (0, "0", "0.0"):  # no KL term, so nothing for the controller to do
        defaults.pop("kl_target", None)
    if values.get("reward"):
        defaults.pop("reward_model", None)
    values = defaults | values
    values["output_dir"] = Path(str(values["output_dir"])).expanduser().resolve()
    try:
        settings = kind(**values)
    except ValidationError as error:
        raise InputError(" ".join(map(_explain, error.errors()))) from None
    _check_together(settings)
    return settings


def _overrides(lesson: str, overrides: Any) -> dict[str, Any]:
    """`{"beta": 0.1}`, `{"ppo.beta": 0.1}` and `{"ppo": {"beta": 0.1}}` all set PPO's beta."""
    if isinstance(overrides, str):
        overrides = _json("overrides", overrides)
    if not isinstance(overrides, Mapping):
        raise InputError('overrides must be a JSON object, such as {"beta": 0.1}.')
    flat = {}
    for key, value in overrides.items():
        nested = key in LESSONS and isinstance(value, Mapping)
        flat |= {f"{key}.{k}": v for k, v in value.items()} if nested else {key: value}
    mine = {}
    for key, value in flat.items():
        owner, _, name = key.rpartition(".")
        valid = [f"{each}.{field}" for each, kind in LESSONS.items() for field in kind.model_fields]
        if owner and key not in valid:
            raise InputError(f"There is no setting {key!r}. Did you mean {nearest(key, valid)!r}?")
        if owner in ("", lesson):
            mine[name] = value
    return mine


def _json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}): {text}") from None


def _parse(lesson: str, name: str, value: Any) -> Any:
    """Undo what a command line does to a value, and make local paths absolute."""
    value = str(value) if isinstance(value, Path) else value
    if value in (None, "null", "None"):
        return None
    if isinstance(value, bool) and LESSONS[lesson].model_fields[name].annotation not in (
        bool,
        bool | None,
    ):
        raise InputError(f"{name} cannot be {value}: it is not a switch.")
    many = name in _LISTS or (lesson, name) == ("evaluator", "data")
    if isinstance(value, str) and (name == "columns" or (many and value.startswith("["))):
        value = _json(name, value)
    elif many and isinstance(value, str) and name != "stop" and not Path(value).exists():
        value = [part.strip() for part in value.split(",")]
    elif many and not isinstance(value, list | tuple):
        value = [value]
    if name in _PATHS:
        return [_locate(name, v) for v in value] if many else _locate(name, value)
    return value


def _locate(name: str, value: Any) -> Any:
    """A path made absolute, or a Hub id as it is. A missing path is never taken for an id."""
    if not isinstance(value, str | Path) or not value or str(value).startswith("tiny:"):
        return value
    value, function = str(value), ""
    if name in ("reward", "judge") and (match := re.fullmatch(r"(.+\.py)(:\w+)", value)):
        value, function = match.groups()
    path = Path(value).expanduser()
    if path.exists():
        return f"{path.resolve()}{function}"
    is_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", value) and name not in ("reward", "judge")
    if not is_id or path.suffix in (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".gz"):
        raise InputError(f"{name} is {value}, but there is no such file or folder.")
    return value


def _explain(error: Any) -> str:
    name, text = error["loc"][0], f"{error['msg'][0].lower()}{error['msg'][1:]}"
    message = f"{name} cannot be {error['input']!r}: {text}."
    if error["type"] == "literal_error":
        options = re.findall(r"'(\w+)'", error["ctx"]["expected"])
        message += f" Did you mean {nearest(str(error['input']), options)!r}?"
    return message


def _check_together(s: Settings) -> None:
    def refuse(condition: object, message: str) -> None:
        if condition:
            raise InputError(message)

    if isinstance(s, schema.Training):
        refuse(
            s.quantise != "none" and not s.lora_rank and not getattr(s, "reward_model", None),
            "Quantised weights train only through LoRA: set lora_rank above 0, or quantise to none.",
        )
        refuse(s.split and not s.data, "split chooses a part of data, which is not set.")
    if isinstance(s, schema.Generating):
        refuse(
            s.max_new_tokens + 2 > s.max_length,
            f"max_new_tokens ({s.max_new_tokens}) leaves no room in max_length ({s.max_length}).",
        )
    if isinstance(s, schema.Policy):
        refuse(s.reward and s.reward_model, "Give reward or reward_model, not both.")
        refuse(
            s.data and not (s.reward or s.reward_model or getattr(s, "reward_base", None)),
            "With your own data, set reward or reward_model: lesson 02's model knows only the support desk.",
        )
    if isinstance(s, schema.PPO):
        refuse(
            s.top_k or s.top_p < 1,
            "PPO must score the distribution that it samples: leave top_k at 0 and top_p at 1.",
        )
        refuse(
            s.kl_target and not s.beta,
            "kl_target cannot act while beta is 0. Set kl_target to null.",
        )
    if isinstance(s, schema.VAS):
        size = s.minibatch_size or s.batch_size
        refuse(
            s.batch_size % size,
            f"batch_size ({s.batch_size}) must be a multiple of minibatch_size ({size}).",
        )
        updates = s.epochs * s.batch_size // size
        refuse(
            s.steps and s.steps % updates,
            f"steps must be a multiple of the {updates} updates that a batch gives.",
        )
    if isinstance(s, schema.Evaluator) and s.data_weights:
        refuse(
            len(s.data_weights) != (len(s.data) if s.data else 4),
            "data_weights needs one weight for each source in data (the course's own has four).",
        )
    if isinstance(s, schema.Relabel):
        refuse(
            s.reward_model and s.folds > 1,
            "folds trains models, so it cannot go with reward_model.",
        )
