"""Isolation without namespaces.

Landlock decides which files a command may open, and seccomp refuses what Landlock does not cover.
A few calls are harmless only on the sandbox's own files and processes, which seccomp cannot tell
from others. Those wait for the supervisor, which is outside the command's Landlock domain.
"""
