"""A fused forward pass for the Llama and Qwen families, shared by the engine and the trainer."""
