"""This project's code paths, timed against the usual tools. See docs/performance.md."""
