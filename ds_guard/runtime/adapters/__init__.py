"""The only code that touches DeepSpeed's private attributes. It probes for them, not for versions."""
