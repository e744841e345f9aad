"""A Python loop over an open length stays a loop, or is refused."""

import collections
import itertools

import pytest
import tensorflow as tf
import torch
from torch import nn

import ports
from parity.pairs import assert_close
from ports import tolerances
from ports.ops import loop_python
from tests.conversion.to_keras.porting import Net, assert_agrees, check, randomize
from tests.conversion.to_torch.porting import convert, noise


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.drop = nn.Linear(6, 3), nn.Dropout(0.2)

    def forward(self, x, h):
        return torch.tanh(self.mix(torch.cat([self.drop(x), h], 1)))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([Cell(), Cell()])

    def forward(self, x):
        states, outputs = [x.new_zeros(len(x), 3)] * 2, []
        for t in range(x.shape[1]):
            h = x[:, t] + x[:, -1 - t]
            for layer, cell in enumerate(self.cells):
                h = states[layer] = cell(h, states[layer])
            outputs.append(h)
        outputs = torch.stack(outputs, 1)
        return outputs - outputs.mean()


def test_a_loop_of_cells_runs_and_trains_at_any_length():
    model = Stacked()
    ported = check(model, (None, 3))
    ported.assert_lints()
    assert not ported.report.findings and ported.report.gradient_error is not None
    assert "class Cell(" in ported.code and "layer=self" in ported.code

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(ported.model(x) ** 3)
        return tape.gradient(loss, x)

    compiled = tf.function(slope, input_signature=[tf.TensorSpec((None, None, 3))])
    for length in (1, 6):
        x = torch.tensor(noise(2, length, 3), requires_grad=True)
        (model(x) ** 3).sum().backward()
        assert_close(compiled(x.detach().numpy()), x.grad, tolerances.OUTPUTS, "the gradient")


def spellings(net, x):
    state, written = None, x.new_zeros(x.shape)
    for x_t in x.unbind(1):  # the first turn differs
        state = x_t if state is None else net.fc(state) * x_t.sin()
    falling = [state]
    for t in reversed(range(x.size(1))):
        written[:, t] = x[:, t : t + 1].sum(1) * (t + 1)
        falling.append(falling[-1] / 2)
    sums, before, rising = [state], [], []
    for t in range(1, x.size(1)):  # with no turn at a length of one
        sums += [sums[-1] / 2 + x[:, t] * x[:, t - 1]]
    for place, (a, b) in enumerate(zip(x.split(1, 1), written.unbind(1), strict=True)):
        before.insert(0, state)
        state = a[:, 0] if place == 0 else (state + b).tanh()
        rising.append(last := state[:, :2] * 2)
    rows = torch.stack([row.sum(0) for row in x])
    stacks = torch.stack(sums, 1), torch.stack(before, 2), torch.stack(falling, 1)
    return written, *stacks, torch.cat(rising, 1), rows, last


def test_the_usual_spellings():
    model = Net(spellings, fc=nn.Linear(3, 3))
    ported = check(model, (None, 3))
    assert not ported.report.findings
    for shape in ((1, 1, 3), (3, 2, 3), (2, 41, 3)):
        assert_agrees(model, ported, noise(*shape))


def reversed_rows(x):
    return torch.stack([x[:, t] * 2 for t in reversed(range(x.shape[1]))], 1)


def test_a_branch_after_a_loop_keeps_both_sides_and_the_port_exports(tmp_path):
    def forward(net, x):
        h = x[:, 0]
        for x_t in x.unbind(1):
            h = h.sin() + x_t
        return h if x.shape[1] > 9 else -h

    model = Net(forward)
    ported = check(model, (None, 3))
    assert_agrees(model, ported, noise(2, 4, 3))
    assert ports.export_onnx(ported.model, tmp_path / "model.onnx").ok


def test_a_loop_that_is_read_wrongly_fails_the_check(monkeypatch):
    along = loop_python._along
    monkeypatch.setattr(loop_python, "_along", lambda *given: along(*given[:-1], flip=True))
    with pytest.raises(ports.MismatchError):
        convert(Net(lambda net, x: reversed_rows(x)), input_shape="?,3")


# Each of these does as a plain loop does for its first 5,000 turns.


def by_index(net, x):
    for t in range(x.shape[1]):
        x = x.sin() if t < 5000 else x.cos()
    return x


def by_counter(net, x):
    count = 0
    for _ in x.unbind(1):
        count += 1  # noqa: SIM113
        x = x.sin() if count < 5000 else x.cos()
    return x


def by_attribute(net, x):
    net.seen = 0
    for _ in x.unbind(1):
        net.seen += 1
        x = x.sin() if net.seen < 5000 else x.cos()
    return x


def by_iterator(net, x):
    functions = itertools.chain([torch.sin] * 5000, itertools.repeat(torch.cos))
    for _ in x.unbind(1):
        x = next(functions)(x)
    return x


def by_zip(net, x):
    for _, function in zip(range(x.shape[1]), [torch.sin] * 5000, strict=False):
        x = function(x)
    return x


def by_length_of_list(net, x):
    outputs = []
    for x_t in x.unbind(1):
        outputs.append(x_t.sin() if len(outputs) < 5000 else x_t.cos())
    return torch.stack(outputs, 1)


def by_numbers_in_list(net, x):
    counts = [0]
    for _ in x.unbind(1):
        counts.append(counts[-1] + 1)
        x = x.sin() if counts[-1] < 5000 else x.cos()
    return x


def by_window(net, x):
    outputs = [x_t.sin() for x_t in x.unbind(1)]
    return torch.stack(outputs[-5000:], 1)


def by_deque(net, x):
    window = collections.deque(maxlen=5000)
    for x_t in x.unbind(1):
        window.append(x_t.sin())
    return torch.stack(list(window), 1)


def by_delay(net, x):
    waiting = [x[:, 0]] * 5000
    for x_t in x.unbind(1):
        waiting = [*waiting[1:], waiting[0] + x_t]
    return waiting[-1]


def by_values(net, x):
    for x_t in x.unbind(1):
        if x_t.sum() > 5000:
            break
        x = x.sin()
    return x


def growing(net, x):
    return torch.stack([x[:, : t + 1].mean(1) for t in range(x.shape[1])], 1)


def nested(net, x):
    return torch.stack([torch.stack([step * 2 for step in row]) for row in x])


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (by_index, "Python looks at the index"),
        (by_counter, "count changes from turn to turn"),
        (by_attribute, "net.seen changes"),
        (by_iterator, "functions is an iterator"),
        (by_zip, "plain Python number"),
        (by_length_of_list, "uses the list outputs in line"),
        (by_numbers_in_list, "counts.* changes"),
        (by_window, "uses the list outputs in line"),
        (by_deque, "window changes"),
        (by_delay, "waiting.* changes"),
        (by_values, "branches on the values"),
        (growing, "depends on the index"),
        (nested, "another such loop inside"),
    ],
)
def test_a_turn_that_may_differ_is_refused(forward, words):
    with pytest.raises(ports.PortsError, match=rf"test_loops.py:\d+.* {words}"):
        convert(randomize(Net(forward)), input_shape="?,3")
