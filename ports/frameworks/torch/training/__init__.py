"""Reading a PyTorch training setup, and writing the `training.py` of a PyTorch port."""
