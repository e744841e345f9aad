"""The cells of `layers.RNN`."""

import functools
from typing import Any

import tensorflow as tf

from ports.frameworks.keras import layers

LAYERS_OF_CELLS = {"SimpleRNNCell": "SimpleRNN", "LSTMCell": "LSTM", "GRUCell": "GRU"}


def is_cell(layer: Any) -> bool:
    return hasattr(layer, "state_size") and not hasattr(layer, "cell")


def as_stock_layer(layer: Any, stock: Any) -> tuple[str, dict[str, Any]] | None:
    """The kind and the options of `LSTM` for `RNN(LSTMCell(...))`, and likewise for the others."""
    cell = layers.stock_class(layer.cell) if stock.__name__ == "RNN" else None
    if cell is None or cell.__name__ not in LAYERS_OF_CELLS:
        return None
    options = cell.get_config(layer.cell) | stock.get_config(layer)
    del options["cell"]
    return LAYERS_OF_CELLS[cell.__name__], options


def opens_its_forget_gate(layer: Any, every_layer: list[Any]) -> bool:
    """For a cell that is ported op by op. The reader of a whole layer sees to that by itself."""
    is_cut_out = any(getattr(other, "cell", None) is layer for other in every_layer)
    return is_cell(layer) and getattr(layer, "unit_forget_bias", False) and not is_cut_out


def plain_loops(operations: list[Any]) -> list[layers.Patch]:
    """Patches that give each `RNN` of Keras 3 the loop that a person would write.

    Keras's own calls the cell once more, for the shape of its output. A port would repeat that.
    """
    return [
        (layer, "inner_loop", functools.partial(_plain_loop, layer, layer.inner_loop))
        for layer in operations
        if getattr(getattr(layer, "inner_loop", None), "__qualname__", "") == "RNN.inner_loop"
        if layers.STOCK_MODULES.match(layer.inner_loop.__module__) and not layer.unroll
    ]


def _plain_loop(
    layer: Any, own_loop: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> tuple[Any, Any, Any]:
    """The last output, all outputs, and the last states."""
    options = {"training": training} if getattr(layer.cell, "_call_has_training_arg", False) else {}

    def call_cell(x: tf.Tensor, states: list[tf.Tensor]) -> tuple[Any, list[tf.Tensor]]:
        nested = tuple(tf.nest.pack_sequence_as(initial_state, states))
        output, new_states = layer.cell(x, nested, **options)
        return output, tf.nest.flatten(new_states)

    has_plain_mask = mask is None or (tf.is_tensor(mask) and mask.shape.rank == 2)
    if not (has_plain_mask and tf.is_tensor(sequences)):
        return own_loop(sequences, initial_state, mask, training)
    starts = tf.nest.flatten(initial_state)
    like, states = call_cell(sequences[:, 0], starts)
    if not tf.is_tensor(like) or None in like.shape[1:]:
        return own_loop(sequences, initial_state, mask, training)
    place_of_output = next((place for place, state in enumerate(states) if state is like), None)
    batch, length = tf.shape(sequences)[0], tf.shape(sequences)[1]
    zeros = tf.zeros([batch, *like.shape[1:]], like.dtype)

    def turn(t: Any, outputs: Any, before: tf.Tensor, states: list[tf.Tensor]) -> tuple[Any, ...]:
        time = length - 1 - t if layer.go_backwards else t
        output, new_states = call_cell(sequences[:, time], states)
        if mask is not None:
            is_real = tf.cast(mask[:, time], tf.bool)
            output = _where(is_real, output, zeros if layer.zero_output_for_mask else before)
            new_states = [*map(functools.partial(_where, is_real), new_states, states)]
        return t + 1, outputs.write(t, output), output, new_states

    variables = 0, tf.TensorArray(like.dtype, length, element_shape=like.shape), zeros, starts
    _, outputs, last, finals = tf.while_loop(lambda t, *_: t < length, turn, variables)
    if mask is None and place_of_output is not None:
        last = finals[place_of_output]
    batch_first = tf.transpose(outputs.stack(), [1, 0, *range(2, like.shape.rank + 1)])
    return last, batch_first, tuple(tf.nest.pack_sequence_as(initial_state, finals))


def _where(is_real: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    return tf.where(is_real[(slice(None), *[None] * (new.shape.rank - 1))], new, old)
