"""What makes the findings of single rules moot. Each rule lists the reviews that it needs."""
