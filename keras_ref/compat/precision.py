"""For a port that may compute in half precision."""

from pathlib import Path

import keras
import ml_dtypes


def lowest(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).min)


def load_model(path: Path, dtype: str) -> keras.Model:
    """Its layers are made under this dtype policy."""
    usual = keras.config.dtype_policy()
    keras.config.set_dtype_policy(dtype)
    try:
        return keras.saving.load_model(path)
    finally:
        keras.config.set_dtype_policy(usual)
