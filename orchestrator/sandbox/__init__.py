"""Places where code that can't be trusted runs. One file or folder per back end."""
