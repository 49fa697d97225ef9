"""Holds the package to what release 0.1.0 promised. `freeze.py` recorded that in `0.1.0/`."""

from tests.batch.conftest import course  # noqa: F401
