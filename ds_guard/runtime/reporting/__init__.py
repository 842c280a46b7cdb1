"""The log, the events, hints and charts."""
