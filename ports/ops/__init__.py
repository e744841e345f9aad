"""One file for each family of ops: its attributes, its readers, and its writer with its layout."""

from ports.ops import (
    activation,
    attention,
    augmentation,
    conv,
    custom,
    dense,
    elementwise,
    indexing,
    noise,
    norm,
    pool,
    recurrent,
    reduce,
    resize,
    shape,
    sizes,
)

FAMILIES = (
    *(conv, pool, dense, norm, activation, noise, recurrent, attention, resize, augmentation),
    *(elementwise, reduce, shape, indexing, sizes, custom),
)
