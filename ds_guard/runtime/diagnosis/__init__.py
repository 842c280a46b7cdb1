"""Finds where a fault arose, by running its micro-batch again after the fact."""
