"""The default back end: a warm Python inside bubblewrap, which forks each sandbox."""
