"""What each API's clients send and expect beyond what vLLM's routes do: spellings, errors and signs of life."""
