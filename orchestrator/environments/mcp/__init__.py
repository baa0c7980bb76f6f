"""Tools from servers of the Model Context Protocol. This needs the `mcp` package."""
