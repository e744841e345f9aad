"""Reading a Keras training setup, and writing the `training.py` of a Keras port."""
