"""The record of a run, from which logs, monitor, supervisor and report all come."""
