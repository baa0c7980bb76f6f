"""The `openenv` environment: a server that speaks OpenEnv's protocol."""
