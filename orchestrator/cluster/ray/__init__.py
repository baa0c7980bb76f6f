"""A Ray cluster. Only a child of the run, the agent, and the actors ever import Ray."""
