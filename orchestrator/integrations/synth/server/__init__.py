"""`rlrun serve-env`: a config's environments behind the routes of synth-ai's hosted service."""
