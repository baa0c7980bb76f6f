"""The chat APIs that clients speak. Each reads a `ClientRequest`, and writes its own replies."""
