"""The HTML reports, each of which is one file that works offline."""
