"""Whether the ranks are alive and getting on: the supervisor's plan, heartbeats, stacks and hangs."""
