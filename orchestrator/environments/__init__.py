"""Tasks, and the episodes that are played on them."""
