"""The commands. Each parses, calls and prints, and imports torch or vLLM only once it runs."""
