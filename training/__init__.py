"""Trains the pocket model that `v41 serve --demo` serves. docs/testing.md explains how."""
