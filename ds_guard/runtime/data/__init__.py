"""Follows the loaders: which examples each batch holds, and which are left out."""
