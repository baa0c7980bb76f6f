"""Scores replies with a reward model. It needs a renderer and torch, so it is above `graders`."""
