"""Will a job fit? Reads it as the linter does, has it traced, and finds what to change."""
