"""What front ends, launchers, optimizers and releases do."""
