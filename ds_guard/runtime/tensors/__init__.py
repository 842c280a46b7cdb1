"""Measures, masks and finds tensors."""
