"""Turns a run folder into statistics, a summary and a report."""
