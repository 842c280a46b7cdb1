"""Follows a shell script as bash would, as far as it can be known without running it."""
