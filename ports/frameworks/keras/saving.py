"""A way round a slip in Keras 3 that slows the saving and loading of a model."""

import functools
from contextlib import AbstractContextManager

from keras.src.saving import saving_lib

from ports.frameworks.keras import layers


def with_working_cache() -> AbstractContextManager[None]:
    """Keras makes a blank layer to learn which attributes to skip, and means to do so once.

    It stores the answer under one key and seeks it under another, so it does so for every layer.
    """
    name = "get_attr_skipset"
    function = getattr(saving_lib, name, None)
    return layers.patched([(saving_lib, name, functools.cache(function))] if function else [])
