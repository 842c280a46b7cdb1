"""Checks that a finite run learns as it was meant to. Each gives one notice, and stops nothing."""
