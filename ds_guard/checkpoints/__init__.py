"""Finds, scans and chooses checkpoints without torch, and knows whose each one is."""
