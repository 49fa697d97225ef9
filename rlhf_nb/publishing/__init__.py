"""Handing the course out: laying out a copy, and saving outputs into its notebooks."""
