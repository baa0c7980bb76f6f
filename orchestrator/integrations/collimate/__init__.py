"""Sandboxes on a Collimate service, through its daemons or its gateway."""
