"""The `agent` environment: a program of the user's, which calls the model by HTTP."""
