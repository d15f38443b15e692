"""The process of `v41 serve` itself: it owns the port, the signals and the KV pool, and never imports vLLM."""
