"""Reads what a training job prints: ranks, bars, metrics, tracebacks and launcher exits."""
