"""What an answer draws on in a notebook's cells. The check and the grader both go by this."""

import ast
import dis
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CodeType

from IPython.core.inputtransformer2 import TransformerManager


def parse(source: str) -> list[ast.stmt]:
    return ast.parse(TransformerManager().transform_cell(source)).body  # allowing for %magics


def _instructions(code: CodeType, *, inner: bool) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts if inner else ():
        if isinstance(constant, CodeType):
            yield from _instructions(constant, inner=True)


def _names(node: ast.stmt, *operations: str, inner: bool = True) -> set[str]:
    code = compile(ast.Module([node], []), "<cell>", "exec")
    return {i.argval for i in _instructions(code, inner=inner) if i.opname in operations}


class Definitions:
    """The top-level statement that last sets each name, over cells in the order they ran."""

    def __init__(self, sources: Sequence[str]) -> None:
        self.by_name: dict[str, ast.stmt] = {}
        for source in sources:
            with suppress(SyntaxError, ValueError, RecursionError):
                for node in parse(source):
                    for name in _names(node, "STORE_NAME", inner=False):
                        self.by_name.pop(name, None)
                        self.by_name[name] = node

    def behind(self, name: str) -> list[ast.stmt]:
        """The statement that sets a name, with all that it needs, in order."""
        needed, waiting = set[str](), {name} & self.by_name.keys()
        while waiting:
            needed.add(one := waiting.pop())
            used = _names(self.by_name[one], "LOAD_NAME", "LOAD_GLOBAL")
            waiting |= (used & self.by_name.keys()) - needed
        return list({id(n): n for key, n in self.by_name.items() if key in needed}.values())

    def borrowing(self, name: str) -> str:
        """Why the answer does not count, if it leans on the package or on what the lesson made."""

        def borrows(node: ast.stmt) -> bool:
            return any(m.partition(".")[0] == "rlhf_nb" for m in _names(node, "IMPORT_NAME"))

        if not any(map(borrows, self.behind(name))):
            return ""
        used = sorted(_names(self.by_name[name], "LOAD_NAME", "LOAD_GLOBAL") - {name})
        first = next((each for each in used if any(map(borrows, self.behind(each)))), "rlhf_nb")
        return (
            f"It uses `{first}`, which is the package's or the lesson's. An answer must work "
            "without rlhf_nb: from its arguments, PyTorch and what you define yourself."
        )
