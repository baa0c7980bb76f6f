"""The program that runs in a sandbox. Its files are joined into one, so they share a namespace."""
