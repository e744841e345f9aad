"""An ONNX file is right at other sizes, or raises there."""

import keras
import pytest
import torch

import ports
from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.test_export import run
from tests.conversion.to_torch.porting import noise
from tests.frameworks.test_keras_sizes import model_of
from tests.frameworks.test_torch_sizes import net


@pytest.mark.parametrize(
    ("function", "inside", "outside"),
    [
        (lambda x: torch.cat([part.sort(0).values for part in x.split(16)]), (16, 9), (17, 9)),
        (lambda x: -x if x[:, :600:2].size(1) > 256 else x, (2, 512), (2, 513)),
    ],
)
def test_a_pytorch_export_checks_what_it_assumes(function, inside, outside, tmp_path):
    model, x = net(function), noise(*inside, 4)
    ports.export_onnx(model, tmp_path / "m.onnx", input_shape="?,4")
    assert_close(
        run(tmp_path / "m.onnx", x)[0], model(torch.tensor(x)).detach(), tolerances.OUTPUTS
    )
    with pytest.raises(Exception, match=r"This port needs .*test_export_sizes.py"):
        run(tmp_path / "m.onnx", noise(*outside, 4))


def test_arithmetic_that_the_exporter_follows_is_exported(tmp_path):
    model, x = net(lambda x: x / x.size(1) ** 0.5), noise(2, 900, 4)
    ports.export_onnx(model, tmp_path / "m.onnx", input_shape="?,4")
    assert_close(
        run(tmp_path / "m.onnx", x)[0], model(torch.tensor(x)).detach(), tolerances.OUTPUTS
    )


@pytest.mark.parametrize(
    "function",
    [lambda x: -x if x.size(1) in {100} else x, lambda x: -x if x.size(1) ** 0.5 > 99 else x],
)
def test_what_no_check_covers_is_refused(function, tmp_path):
    with pytest.raises(ports.PortsError, match=r"test_export_sizes.py:\d+"):
        ports.export_onnx(net(function), tmp_path / "m.onnx", input_shape="?,4")


def test_a_keras_export_checks_what_it_assumes(tmp_path):
    model, x = model_of(keras, lambda x: -x if (x.shape[1] or 0) > 100 else x), noise(2, 100, 4)
    ports.export_onnx(model, tmp_path / "m.onnx")
    assert_close(run(tmp_path / "m.onnx", x)[0], model(x), tolerances.OUTPUTS)
    with pytest.raises(Exception, match=r"shape\[1\] <= 100"):
        run(tmp_path / "m.onnx", noise(2, 101, 4))
