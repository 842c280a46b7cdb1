"""Judges the course of a training from its numbers alone. Nothing here imports torch."""
