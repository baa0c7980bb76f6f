"""Reads rows from files and the hub, turns them into prompts and tasks, and splits them."""
