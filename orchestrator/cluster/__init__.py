"""The machines that a run may use, and the processes that it starts on them."""
