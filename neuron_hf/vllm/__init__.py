"""Both ends of the weight sync with a vLLM server. The server imports this package, so it imports nothing."""
