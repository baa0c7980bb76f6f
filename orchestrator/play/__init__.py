"""`rlrun play`: the ordinary episode loop, with a person or a script as the model."""
