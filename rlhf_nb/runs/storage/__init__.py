"""What a run keeps: its folder, checkpoints, trackers and the Hub."""
