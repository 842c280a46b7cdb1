"""Runs a training command, and restarts it when it diverges, crashes or stalls."""
