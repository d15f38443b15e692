"""The Engram table, which is read from the disk a few rows at a time, or held in RAM."""
