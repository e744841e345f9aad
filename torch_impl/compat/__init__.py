"""Keras's behaviours, written in PyTorch."""
