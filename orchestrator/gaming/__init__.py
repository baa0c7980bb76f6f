"""Tries to fool a reward with replies that solve nothing, for `rlrun probe` and for preflight."""
