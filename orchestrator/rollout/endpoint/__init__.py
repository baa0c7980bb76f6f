"""OpenAI's chat API over HTTP, for `rlrun serve` and for the harnesses of a run."""
