"""Names that release 0.1.0 offered, kept for programs that import them. There is nothing to read.

Each module hands over to `rlhf_nb.recipes` or `rlhf_nb.tasks`. The package imports none of them.
"""
