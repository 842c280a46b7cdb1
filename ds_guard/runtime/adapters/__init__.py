"""The only code that wraps a method or touches DeepSpeed's or torch's private parts.

It probes for attributes, and does not compare versions.
"""
