"""From logits to a token and its log-probabilities, in plain torch on any device."""
