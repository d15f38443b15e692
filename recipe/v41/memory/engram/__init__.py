"""The Engram table, which stays on disk and is read a few rows at a time."""
