"""A Ray cluster. Only the agent, which is a child process, and the actors import Ray."""
