"""The `verifiers` environment: an installed environment package of that library."""
