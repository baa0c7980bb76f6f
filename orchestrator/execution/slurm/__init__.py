"""Submits a run to SLURM, carries it out inside the jobs, and follows or stops it."""
