"""The v41k backend: wrappers that check operands, take outputs from the workspace and launch kernels."""
