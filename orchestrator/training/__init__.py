"""The trainer, which computes logprobs and gradients in one process or over FSDP ranks."""
