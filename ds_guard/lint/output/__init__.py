"""One module for each output format. Each writes a file's findings as they come, in flat memory."""
