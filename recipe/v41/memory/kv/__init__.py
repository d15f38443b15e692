"""The KV cache: what attention keeps of a sequence, on the GPU and in the host's pool."""
