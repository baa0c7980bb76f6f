"""The default backend: a warm Python inside bubblewrap, which forks each sandbox."""
