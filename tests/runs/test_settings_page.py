"""docs/settings.md follows schema.py. To regenerate its tables, run this file with Python."""

import json
from pathlib import Path

from rlhf_nb.runs.lessons import LESSONS, common, schema

PAGE = Path(__file__).resolve().parents[2] / "docs" / "settings.md"
MARK = "<!-- Generated from here on by: python tests/runs/test_settings_page.py -->\n"
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
KINDS = {"string": "text", "boolean": "true or false", "object": "JSON object"}


def accepts(field):
    if "anyOf" in field:
        return accepts(field["anyOf"][0])
    if "enum" in field:
        return ", ".join(f"`{option}`" for option in field["enum"])
    if "prefixItems" in field:
        return f"two, each a {accepts(field['prefixItems'][0])}"
    if field["type"] == "array":
        return f"list: {accepts(field['items'])}"
    limits = [f"{sign} {field[key]}" for key, sign in BOUNDS.items() if key in field]
    return f"{KINDS.get(field['type'], field['type'])} {' and '.join(limits)}".strip()


def tables():
    lines = []
    for kind in (vars(common) | vars(schema)).values():
        if not (isinstance(kind, type) and issubclass(kind, common.Settings)):
            continue
        users = [f"`{name}`" for name, each in LESSONS.items() if issubclass(each.settings, kind)]
        lines += ["", f"## {'Every notebook' if kind is common.Settings else ', '.join(users)}", ""]
        lines += ["| Setting | Takes | Default | Meaning |", "|---|---|---|---|"]
        fields = kind.model_json_schema()["properties"]
        for name in (name for name in kind.__annotations__ if name in fields):
            field = fields[name]
            default = "" if field.get("default") is None else f"`{json.dumps(field['default'])}`"
            lines.append(f"| `{name}` | {accepts(field)} | {default} | {field['description']} |")
    return "\n".join(lines) + "\n"


def current():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables()


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == current(), __doc__


if __name__ == "__main__":
    PAGE.write_text(current(), encoding="utf-8", newline="\n")
