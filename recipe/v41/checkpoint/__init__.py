"""Reading and writing DeepSeek-V4.1 checkpoints. Nothing here needs torch."""
