"""Hyperparameter sweeps: W&B's file format, run on Optuna."""
