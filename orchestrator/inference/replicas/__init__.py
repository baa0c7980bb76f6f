"""One `Engine` over several sampling servers, which are replaced when they fail."""
