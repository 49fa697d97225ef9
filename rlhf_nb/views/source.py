"""Showing the package's own code inside a lesson."""

import inspect
from typing import Any

from IPython.display import Markdown


def source(code: Any) -> Markdown:
    return Markdown(f"```python\n{inspect.getsource(code)}```")
