"""One rank's step: prefill chunks, decode rounds and sampling."""
