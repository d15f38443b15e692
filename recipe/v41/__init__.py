"""DeepSeek-V4.1-Flash on Volta GPUs."""
