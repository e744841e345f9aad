"""Runs and sweeps, in the terminal and as a page."""
