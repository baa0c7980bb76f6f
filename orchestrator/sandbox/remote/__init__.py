"""What the backends share whose sandboxes are virtual machines of a service."""
