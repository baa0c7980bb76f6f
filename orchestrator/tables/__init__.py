"""Reads rows from the files and data sets that users bring, one module per format."""
