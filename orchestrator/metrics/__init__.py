"""Computes, records and monitors the metrics of training steps."""
