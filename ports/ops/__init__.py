"""One file for each family of ops: its attributes, its readers, and its writer with its layout."""

from ports.ops import (
    activation,
    arithmetic,
    attention,
    augmentation,
    branch,
    conv,
    counterparts,
    custom,
    dense,
    elementwise,
    indexing,
    matrices,
    networks,
    noise,
    norm,
    pad,
    pointwise,
    pool,
    rearrange,
    recurrent,
    reduce,
    registered,
    resize,
    shape,
    sizes,
    spectral_norm,
)

FAMILIES = (
    registered,
    *(conv, pool, dense, norm, activation, noise, recurrent, attention, resize, augmentation),
    *(elementwise, arithmetic, reduce, shape, rearrange, pad, indexing, sizes, branch, custom),
    *(counterparts, pointwise, matrices, networks, spectral_norm),
)
