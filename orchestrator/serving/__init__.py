"""The HTTP API of a model, for `rlrun serve` and for the harnesses of a run."""
