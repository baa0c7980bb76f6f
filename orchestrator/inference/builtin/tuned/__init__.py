"""Decoding for the Llama and Qwen families."""
