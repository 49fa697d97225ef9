"""Descriptions of what a program can call, as plain data, and how two of them can clash."""

import argparse
import ast
import dataclasses
import inspect
import json
import pkgutil

import torch

_OPERATORS = ("__call__", "__add__", "__mul__", "__rmul__", "__len__", "__getitem__", "__iter__")
_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_STARRED = ("VAR_POSITIONAL", "VAR_KEYWORD")


def find(name):
    """What `from module import name` gives, for `module:name`."""
    module, _, attribute = name.partition(":")
    __import__(module, fromlist=[attribute])
    return pkgutil.resolve_name(name)


def _default(value):
    """A formula or an object counts by its name, so that it may move or gain a field."""
    if isinstance(value, str | int | float | tuple | torch.dtype | None):
        return repr(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def signature(function):
    """`name KIND` or `name KIND default`, for each parameter in order."""
    return [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" {_default(p.default)}")
        for p in inspect.signature(function).parameters.values()
    ]


def describe(thing, imported=True):
    """The parameters of a callable, and the public members of a class or module.

    A module's members include those `imported` into it, so that a function may move.
    """
    if inspect.ismodule(thing):
        members = {
            name: describe(member)
            for name, member in inspect.getmembers(thing, inspect.isfunction)
            if not name.startswith("_") and (imported or member.__module__ == thing.__name__)
        }
        return {"members": members}
    if not (inspect.isclass(thing) and thing.__module__.startswith("rlhf_nb")):
        routine = callable(thing) and inspect.isroutine(inspect.unwrap(thing))
        return {"parameters": signature(thing)} if routine else {}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("rlhf_nb")]
    names = {n for base in ours for n in vars(base) if n in _OPERATORS or not n.startswith("_")}
    members = {name: describe(getattr(thing, name)) for name in sorted(names)}
    if dataclasses.is_dataclass(thing):
        members |= {field.name: {} for field in dataclasses.fields(thing)}
    return {"parameters": signature(thing.__init__), "members": members}


def faults(was, now, name):
    """Each way in which a use that fitted the description `was` does not fit `now`."""
    if "parameters" in was and "parameters" not in now:
        yield f"{name} cannot be called"
    elif "parameters" in was:
        yield from (f"{name}: {f}" for f in call_faults(was["parameters"], now["parameters"]))
    for member, old in was.get("members", {}).items():
        if member in now.get("members", {}):
            yield from faults(old, now["members"][member], f"{name}.{member}")
        else:
            yield f"{name}.{member} is gone"


def call_faults(was, now):
    old, new = ([(*text.split(" ", 2), None)[:3] for text in each] for each in (was, now))
    kept = set()
    for position, (name, kind, default) in enumerate(old):
        if kind in _STARRED:
            fits = [i for i, p in enumerate(new) if p[1] == kind]
        elif kind == "POSITIONAL_ONLY":
            fits = [i for i, p in enumerate(new) if p[1] in _BY_POSITION and i == position]
        else:
            kinds = (kind, "POSITIONAL_OR_KEYWORD")
            fits = [i for i, p in enumerate(new) if p[0] == name and p[1] in kinds]
        kept.update(fits)
        if not fits:
            yield f"{name} cannot be given as it was"
        elif kind in (*_BY_POSITION, "VAR_POSITIONAL") and fits[0] != position:
            yield f"{name} has moved"
        elif default not in (None, new[fits[0]][2]):
            yield f"{name} has lost its default {default}"
    for position, (name, kind, default) in enumerate(new):
        if position not in kept and kind not in _STARRED and default is None:
            yield f"{name} is new and required"


def code_cells(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def notebook_parameters(notebook):
    statements = ast.parse(code_cells(notebook)[0]).body
    return {each.targets[0].id: ast.literal_eval(each.value) for each in statements}


def settings(kind):
    """Each setting, with its choices where it has a fixed set."""
    return {
        name: [choice for part in field.get("anyOf", [field]) for choice in part.get("enum", [])]
        for name, field in kind.model_json_schema()["properties"].items()
    }


def commands():
    """For each command, its flags by every spelling and its positional arguments by number."""
    from rlhf_nb._arguments import _parser

    top = _parser()
    [below] = (a for a in top._actions if isinstance(a, argparse._SubParsersAction))
    found = {}
    for command, parser in {"rlhf-nb": top, **below.choices}.items():
        positional = [action for action in parser._actions if not action.option_strings]
        found[command] = {
            spelling: {
                "nargs": action.nargs,
                "type": getattr(action.type, "__name__", "str"),
                "default": action.default,
                "required": action.required and action.nargs != "*",
            }
            for action in parser._actions
            for spelling in action.option_strings or [f"argument {positional.index(action) + 1}"]
        }
    return found
