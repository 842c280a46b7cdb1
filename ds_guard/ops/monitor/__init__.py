"""Works out the status of a run from its events or from its text log."""
