"""rlrun: RL post-training of language models from one TOML file."""
