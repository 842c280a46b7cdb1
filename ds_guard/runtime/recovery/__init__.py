"""Divergence, rollback and quarantine: what is done about trouble that lasts."""
