"""The `shell` environment: tasks done with a shell in one sandbox, and verified in another."""
