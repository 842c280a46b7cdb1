"""What a job needs of memory. Only `tracing` imports torch, and it runs in a process of its own."""
