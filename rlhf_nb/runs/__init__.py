"""Settings, run folders, checkpoints, processes, and executing notebooks."""
