"""Finds mistakes in configs. Never imports torch or deepspeed."""
