"""What the notebooks need around the methods: data, starting models, rewards and verdicts."""
