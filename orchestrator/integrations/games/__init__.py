"""Text games, each with a scripted solver."""
