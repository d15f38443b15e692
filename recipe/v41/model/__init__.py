"""The forward pass, as docs/model.md states it."""
