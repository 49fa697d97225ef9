"""Readying the kernel for a lesson."""

import torch

from rlhf_nb.models.hardware import Hardware, choose_hardware


def prepare_hardware(precision: str) -> Hardware:
    """Choose the device and precision. Call it before any tensor work, so that all threads obey."""
    # Gradients of unlikely tokens fall below 1e-38, where a CPU multiplies many times slower.
    # Rounding them to 0 affects the whole process, so lessons do it and the library does not.
    torch.set_flush_denormal(True)
    torch.set_printoptions(precision=2, sci_mode=False, linewidth=150, threshold=200)
    return choose_hardware(precision)
