"""What runs inside bubblewrap. It has the standard library and this package, and nothing else."""
