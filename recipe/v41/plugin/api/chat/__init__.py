"""The model's format: from a conversation to its prompt's tokens, and from a reply's tokens to its text and calls."""
