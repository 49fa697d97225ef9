"""What a policy is asked to do: its rows, its start, its reward and its judges."""
