"""The TOML dialect of synth-ai: how its files are told from native ones, and what they mean."""
