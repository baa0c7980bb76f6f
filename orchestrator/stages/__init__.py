"""The kinds of stage, one to a file, and the training loop that they share."""
