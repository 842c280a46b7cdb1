"""Puts back whatever a replay changes, and stops one before it does what cannot be put back."""
