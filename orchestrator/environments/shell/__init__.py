"""Tasks that are done with a shell in one sandbox, and verified in another."""
