"""The reference models and their training in PyTorch. `keras_ref` is its twin, file for file."""
