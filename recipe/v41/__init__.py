"""DeepSeek-V4.1-Flash on Volta GPUs."""

__version__ = "0.1.0"
