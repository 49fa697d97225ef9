"""Tables, plots and widgets. Each is a view of a plain function."""

import inspect
from typing import Any

from IPython.display import Markdown

from rlhf_nb.views.tables import Table, headline_table, replies_table, verdicts_table, with_interval


def show_source(code: Any) -> Markdown:
    """Show the package's own code inside a lesson."""
    return Markdown(f"```python\n{inspect.getsource(code)}```")
