"""Training algorithms: advantages, losses, and the steps that apply them through a `Trainer`."""
