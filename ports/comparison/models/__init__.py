"""Comparing two models in inference: their outputs, and layer by layer where they differ."""
