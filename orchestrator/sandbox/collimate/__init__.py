"""Sandboxes on a Collimate service: its daemons, or its gateway."""
