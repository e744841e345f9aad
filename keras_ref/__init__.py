"""The reference models and their training in Keras. `torch_impl` is its twin, file for file."""
