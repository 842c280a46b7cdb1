"""Puts back what a bad step changed."""
