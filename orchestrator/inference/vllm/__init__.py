"""Sampling from a vLLM server, through its stock endpoints."""
