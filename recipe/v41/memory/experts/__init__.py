"""The expert cache: which routed experts are on the GPU, and how the others get there."""
