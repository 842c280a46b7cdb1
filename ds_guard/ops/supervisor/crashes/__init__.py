"""Names the rank that failed first, its cause, and what to do about it."""
