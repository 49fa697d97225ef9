"""The optimiser, and the stage that feeds a loop and records it."""
