"""Starts, resumes and stops runs, on this machine or through SLURM."""
