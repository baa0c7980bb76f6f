"""The forward pass of the Llama and Qwen families, for the sampler and the trainer alike."""
