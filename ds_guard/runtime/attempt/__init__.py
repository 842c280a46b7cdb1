"""What this process is told of the attempt that it runs in, and what it tells the supervisor."""
