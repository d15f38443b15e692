"""What vLLM's encoder and parsers lack for agents: stable prompts on the way in, and mended markup on the way out."""
