"""The vLLM engine, which is used through its stock HTTP API."""
