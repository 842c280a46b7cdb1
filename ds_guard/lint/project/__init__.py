"""Finds the files to lint, their settings, and the files that belong to one launch."""
