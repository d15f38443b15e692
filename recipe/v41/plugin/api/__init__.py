"""The API server's process: the routes, the key, and the way from a request to its prompt and back."""
