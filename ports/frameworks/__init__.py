"""The only part of `ports` that imports Keras, TensorFlow or PyTorch, and each only when asked."""
