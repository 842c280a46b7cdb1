"""Finds and scans checkpoints without torch, and without running anything that they contain."""
