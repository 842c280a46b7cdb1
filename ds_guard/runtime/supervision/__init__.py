"""The training process's half of supervision."""
