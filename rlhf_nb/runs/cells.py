"""Reading a lesson's cells without running them."""

import ast
import json

from rlhf_nb.runs.course import notebook_path


def defined(source: str, *, imports: bool = True) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return set()
    names = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names |= {n.asname or n.name for n in nodes if imports and isinstance(n, ast.alias)}
    return names | {n.name for n in nodes if isinstance(n, ast.FunctionDef)}


def code_cells(lesson: str) -> list[tuple[str, str]]:
    """Each code cell's source, and the heading that it stands under."""
    found, heading = [], ""
    for cell in json.loads(notebook_path(lesson).read_text(encoding="utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            headings = [line.lstrip("# ") for line in source.splitlines() if line.startswith("#")]
            heading = headings[-1] if headings else heading
        else:
            found.append((source, heading))
    return found


def results_of(lesson: str) -> set[str]:
    """The names that the lesson's cells compute: all but its parameters, imports and exercises."""
    sources = [source for source, _ in code_cells(lesson)]
    names = set().union(*(defined(source, imports=False) for source in sources))
    given = set().union(*(defined(s) for s in sources if s.startswith("# Parameters")))
    return {name for name in names - given if not name.startswith("my_")}


def cell_to_run(lesson: str, name: str) -> str:
    """Where the lesson defines a name that is missing, for a reader who skipped a cell."""
    for source, heading in code_cells(lesson):
        if name in defined(source):
            first = source.splitlines()[0]
            return (
                f"`{name}` is not there yet. Run the cell that begins `{first}`, under “{heading}”."
            )
    return ""
