"""PyTorch's behaviours, written in Keras."""
