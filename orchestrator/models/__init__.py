"""Loading, saving and knowing `transformers` models, for the engine and the trainer alike."""
