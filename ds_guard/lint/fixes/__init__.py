"""Applies the fixes of findings to a config's text."""
