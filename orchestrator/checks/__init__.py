"""What validation needs beyond the text of a config. Nothing here runs user code."""
