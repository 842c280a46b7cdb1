"""Measures, copies and finds tensors."""
