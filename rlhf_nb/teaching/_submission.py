"""Finding a learner's answers in a notebook, without running any of it."""

import ast
import json
import re
from pathlib import Path

from IPython.core.inputtransformer2 import TransformerManager

from rlhf_nb.errors import InputError
from rlhf_nb.teaching.exercises import EXERCISES


class Submission:
    """`answers` has each exercise of the notebook's lesson, with its cell if it has one."""

    def __init__(self, path: Path) -> None:
        try:
            cells = json.loads(path.read_text(encoding="utf-8-sig"))["cells"]
            code = [cell for cell in cells if cell["cell_type"] == "code"]
            sources = ["".join(cell["source"]) for cell in code]
            tagged = ["exercise" in cell.get("metadata", {}).get("tags", []) for cell in code]
        except OSError as error:
            raise InputError(f"It cannot be opened: {error.strerror}.") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError("It is not a Jupyter notebook, or it is damaged.") from error
        found = {
            name: source
            for source, is_answer in zip(sources, tagged, strict=True)
            for name in re.findall(r"^\s*(?:def\s+|(?=\w+\s*=))my_(\w+)", source, re.MULTILINE)
            if is_answer and name in EXERCISES
        }
        lessons = {EXERCISES[name].lesson for name in found}
        lessons |= set(re.findall(r"""\bstart\(["'](\w+)["']\)""", "\n".join(sources)))
        self.answers = {
            name: found.get(name, "") for name, e in EXERCISES.items() if e.lesson in lessons
        }
        if not self.answers:
            raise InputError("It holds none of the course's exercises.")
        self._definitions = _definitions(sources)

    def statements(self, name: str) -> list[str]:
        """The answer's cell, after the imports, functions and constants that it refers to."""
        own = _parse(self.answers[name])
        needed: set[str] = set()
        waiting = list(own)
        while waiting:
            used = {node.id for node in ast.walk(waiting.pop()) if isinstance(node, ast.Name)}
            for other in (used & self._definitions.keys()) - needed - {f"my_{name}"}:
                needed.add(other)
                waiting.append(self._definitions[other])
        before = [node for other, node in self._definitions.items() if other in needed]
        return [ast.unparse(node) for node in (*before, *own)]


def _parse(source: str) -> list[ast.stmt]:
    return ast.parse(TransformerManager().transform_cell(source)).body  # allowing for %magics


def _definitions(sources: list[str]) -> dict[str, ast.stmt]:
    """The notebook's top-level statements that cannot start any training, by the name they set."""
    found: dict[str, ast.stmt] = {}
    for source in sources:
        try:
            nodes = _parse(source)
        except (SyntaxError, ValueError, RecursionError):
            continue
        for node in nodes:
            if isinstance(node, ast.FunctionDef):
                found[node.name] = node
            elif isinstance(node, ast.Import | ast.ImportFrom):
                found |= {(a.asname or a.name).partition(".")[0]: node for a in node.names}
            elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
                found |= {t.id: node for t in node.targets if isinstance(t, ast.Name)}
    return found
