"""What a vision-language model adds to a language model."""
