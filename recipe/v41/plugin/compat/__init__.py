"""Workarounds for the pinned vLLM and torch. Each says when it can go."""
