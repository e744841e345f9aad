"""A PyTorch port's callbacks follow Keras's rules, and any other callback is named."""

import csv
import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ports
from parity.pairs import assert_close
from ports import tolerances
from ports.codegen.printer import printed
from ports.codegen.transcription import transcribed
from ports.frameworks.keras.training import callbacks as reading
from ports.graph.training import UnportableError
from tests.conversion.test_metrics import (
    BATCH,
    LABELS,
    X,
    assert_same_logs,
    batches_of,
    classifier,
    messages,
    training_of,
)
from tests.conversion.to_torch.porting import convert
from tests.setups import both_versions
from torch_impl.compat import callbacks as helpers

DROP, RATES = 0.8, {2: 0.5}


def step_decay(epoch, lr):
    if epoch in RATES:
        return RATES[epoch]
    return lr * DROP if epoch in (4, 5) else lr


def compiled(k):
    model, optimizer = classifier(k), k.optimizers.SGD(0.2, momentum=0.5)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


@both_versions
def test_a_whole_fit_goes_as_in_keras(k, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, c = compiled(k), k.callbacks
    callbacks = [
        c.LearningRateScheduler(step_decay),
        c.ReduceLROnPlateau("val_accuracy", 0.5, patience=1, cooldown=1, min_lr=0.05),
        c.EarlyStopping(patience=4, min_delta=0.01, restore_best_weights=True),
        c.ModelCheckpoint("best/{epoch}.weights.h5", save_best_only=True, save_weights_only=True),
        c.CSVLogger("log.csv"),
        c.TerminateOnNaN(),
    ]
    ported = convert(model, callbacks=[*callbacks, c.TensorBoard("board")])
    assert messages(ported) == [] and not any(tmp_path.iterdir())
    ported.assert_lints()

    validation = X, np.where(np.arange(len(X)) % 3, LABELS, 0)
    batches, fit = batches_of(X, LABELS), training_of(ported)["fit"]
    history = fit(ported.model, batches, 30, validation=batches_of(*validation))
    logged = rows_of(tmp_path / "log.csv")
    options = {"validation_data": validation, "shuffle": False}
    expected = model.fit(X, LABELS, BATCH, 30, 0, callbacks, **options).history
    assert 5 < len(expected["loss"]) < 30
    assert_same_logs(history, expected)
    assert_close(ported(X)[0], model(X), tolerances.EPOCH_LOSS)

    header, *rows = rows_of(tmp_path / "log.csv")
    assert logged[0] == header
    assert_close(np.float32(logged[1:]), np.float32(rows), tolerances.OUTPUTS)
    ours, theirs = (sorted(tmp_path.glob(f"best/*.{suffix}")) for suffix in ("pt", "h5"))
    assert [path.stem for path in ours] == [path.name.split(".")[0] for path in theirs]
    ported.model.load_state_dict(torch.load(ours[0]))
    board = EventAccumulator("board/validation").Reload()
    assert [x.value for x in board.Scalars("epoch_loss")] == pytest.approx(history["val_loss"])


@both_versions
def test_other_options_are_checked_and_other_callbacks_named(k, tmp_path):
    class Patient(k.callbacks.EarlyStopping):
        pass

    c, path = k.callbacks, str(tmp_path / "{batch}.keras")
    callbacks = [
        c.EarlyStopping("val_accuracy", 0.02, 30, baseline=0.5, start_from_epoch=3),
        c.ReduceLROnPlateau("loss", patience=3, min_delta=0),
        c.ModelCheckpoint(path, "accuracy", save_freq=4),
        c.ModelCheckpoint(
            "a.keras", "val_accuracy", save_best_only=True, initial_value_threshold=1
        ),
        c.LearningRateScheduler(lambda epoch: 0.1 * tf.math.exp(-0.1 * epoch)),
        c.LearningRateScheduler(lambda epoch, lr: lr * np.random.rand()),
        c.LambdaCallback(),
        Patient(),
        c.TensorBoard(tmp_path, update_freq=5),
    ]
    ported = convert(compiled(k), callbacks=callbacks)
    assert [message.split(":")[0] for message in messages(ported)] == [
        "training.py lacks the callback LearningRateScheduler at index 5",
        "training.py lacks the callback LambdaCallback",
        "training.py lacks the callback Patient",
        "training.py lacks update_freq of the callback TensorBoard",
    ]
    assert len(ported.report.training.callbacks) == 6 and not any(tmp_path.iterdir())


def test_a_callback_that_acts_otherwise_is_left_out(monkeypatch, tmp_path):
    (tmp_path / "train.py").write_text(
        "from keras.callbacks import *\ndef make():\n"
        "    return [ReduceLROnPlateau(cooldown=5), TerminateOnNaN(), EarlyStopping('val_f1')]"
    )
    monkeypatch.delitem(reading.OPTIONS["ReduceLROnPlateau"], "cooldown")
    ported = convert(compiled(keras), callbacks=f"{tmp_path / 'train.py'}:make")
    assert "give it a `mode`" in messages(ported)[0] and "acts otherwise" in messages(ported)[1]
    history = training_of(ported)["fit"](ported.model, batches_of(X * np.inf, LABELS), 3)
    assert len(history["loss"]) == 1
    with pytest.raises(ports.PortsError, match="Expected Keras callbacks"):
        convert(compiled(keras), callbacks=[keras.callbacks.EarlyStopping])


def test_a_checkpoint_that_fails_leaves_the_last_one(tmp_path, monkeypatch):
    model, checkpoint = torch.nn.Linear(1, 1), helpers.ModelCheckpoint("unused")
    checkpoint.on_train_begin(model, torch.optim.Adam(model.parameters()))
    checkpoint.save(tmp_path / "last.pt")
    monkeypatch.setattr(torch, "save", lambda state, file: file.write(b"half") / 0)
    with pytest.raises(ZeroDivisionError):
        checkpoint.save(tmp_path / "last.pt")
    (path,) = tmp_path.iterdir()
    assert torch.load(path).keys() == {"model", "optimizer"}


def cosine(epoch, total):
    return (1 + math.cos(math.pi * epoch / total)) / 2


def warm_up(epoch, lr, peak=0.1, epochs=3):
    """Prints, and changes an argument."""
    peak *= min(1, (epoch + 1) / epochs)
    print(f"{peak:.2f}")
    return peak * cosine(epoch, 40)


class Steps:
    def __init__(self):
        self.steps = [(9, 1e-3), (4, 1e-2)]

    def __call__(self, epoch, lr):
        for start, rate in self.steps:
            if start <= epoch < 11:
                return rate
        return float(lr * keras.ops.exp(-0.1))


@pytest.mark.parametrize("schedule", [step_decay, functools.partial(warm_up, peak=0.3), Steps()])
def test_a_schedule_of_epochs_is_written_as_it_was(schedule):
    functions, names = transcribed(schedule, "rate", 2, ()), {"math": math, "np": np}
    exec("\n".join(map(printed, functions)), names)
    for epoch in range(12):
        assert names[functions[-1].name](epoch, 0.2) == pytest.approx(schedule(epoch, 0.2))


def test_a_schedule_with_state_is_refused():
    seen = []

    def remembering(epoch, lr):
        seen.append(lr)
        return seen[0]

    with pytest.raises(UnportableError, match=r"seen\.append"):
        transcribed(remembering, "rate", 2, ())
