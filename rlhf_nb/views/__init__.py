"""Tables, plots and widgets. Each is a view of a plain function."""

from rlhf_nb.views.source import source as show_source
from rlhf_nb.views.tables import Table, headline_table, replies_table, verdicts_table
