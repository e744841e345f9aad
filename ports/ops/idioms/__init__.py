"""Idioms: steps that together are one standard idea, however the source spells them.

Each file has one family. An idiom looks at a node and offers rewrites, best first; `rewriting`
takes the first that is safe. What is not recognised stays as it is, and is ported step by step.
"""

import functools

from ports.graph.core import Graph
from ports.ops.idioms import (
    activations,
    attention,
    axes,
    cleanup,
    convolutions,
    dense,
    embeddings,
    masks,
    modules,
    norms,
    patches,
    statistics,
    totals,
)
from ports.ops.idioms.rewriting import apply_idiom

IDIOMS = (
    dense.product_of_flattened_rows,
    dense.dense,
    embeddings.embedding,
    embeddings.tied_embedding,
    norms.layer_norm,
    activations.activation,
    attention.attention,
    convolutions.one_axis,
    patches.patches,
    masks.boolean_triangle,
    axes.regrouped_axes,
    totals.total,
)


def recognise_idioms(graph: Graph) -> None:
    """Rewrite the graph in place. It computes the same, in training and in its gradients too."""
    as_read = set(graph.nodes)
    cleanup.drop_idle_steps(graph)
    for idiom in IDIOMS:
        apply_idiom(graph, idiom)
    apply_idiom(graph, functools.partial(statistics.adapted_normalization, graph))
    modules.replace_by_layers(graph, set(graph.nodes) - as_read)
    cleanup.drop_repeated_steps(graph)
    cleanup.pass_on_names(graph)
    masks.name_masks(graph)
