"""Keeps what training damaged out of checkpoints."""
