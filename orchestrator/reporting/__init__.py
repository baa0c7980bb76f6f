"""Turns a run folder into scores, a verdict, summaries and reports."""
