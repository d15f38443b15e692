"""The DSpark drafter's files, in both published forms. docs/checkpoints.md describes them."""
