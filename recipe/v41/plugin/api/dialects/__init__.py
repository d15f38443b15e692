"""The APIs: from each one's body to a `ChatRequest`, and from a reply's deltas to each one's events."""
