"""Submits a run to SLURM, executes it inside the batch jobs, and follows or stops it."""
