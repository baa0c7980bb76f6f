"""`rlrun ui`: live pages over a folder of runs and sweeps."""
