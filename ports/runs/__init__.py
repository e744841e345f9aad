"""Training runs: their settings, data and folders, and what is done with a finished one."""
