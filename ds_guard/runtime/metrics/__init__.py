"""Checks and averages of losses and metrics."""
