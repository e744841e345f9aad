"""Timings and whole-data runs, too slow for the tests."""
