"""Comparing how a Keras model and a PyTorch model train."""
