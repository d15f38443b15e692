"""What the server's processes share: files, messages and names. Nothing here imports vLLM."""
