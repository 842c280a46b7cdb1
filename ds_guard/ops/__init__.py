"""Watches, restarts and reports on runs. Never imports torch or deepspeed."""
