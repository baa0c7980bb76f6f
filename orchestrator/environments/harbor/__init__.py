"""The `harbor` environment: folders of Harbor and Terminal-Bench tasks, as they are published."""
