"""Games in plain text, each with a scripted solver."""
