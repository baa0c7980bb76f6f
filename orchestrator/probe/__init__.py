"""`rlrun probe`: a short trial of a config, which says whether its run is worth starting."""
