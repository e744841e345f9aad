"""Running a model as if it rounded otherwise, to measure how far rounding alone moves it.

Another framework's result of a step is, near enough, this one's on inputs that differ in their last
bits. So each step that rounds gets such inputs, which works for models of integer inputs too.
"""

import functools
import re
from collections.abc import Collection

import numpy as np

LAST_BITS = 2.0**-20
MAX_COUNT = 1 << 16  # whole numbers below this may be ids or counts, which nothing rounds
# Functions that subtract numbers near one, so that a tiny result has an error of that size.
SATURATING = """celu cos elu erf erfc expm gelu gru lstm mish selu sigmoid silu softplus swish tanh
    tanhshrink logsigmoid logsoftmax"""
ROUNDING = f"""{SATURATING} activation add addcmul addmm attention average avg baddbmm bilinear bmm
    conv cumprod cumsum dense div divide dot einsum exp iadd imul interpolate isub itruediv linear
    log logsumexp matmul mean mm mul multiply norm normalization normalize pow power prod radd
    rescaling resize resizing rmul rnn rsqrt rsub sampling similarity sin softmax sqrt square std
    sub subtract sum tan truediv var addbmm addcdiv addmv addr cdist cholesky corrcoef cov cross det
    diff digamma dist erfinv fmod frac hypot inner inv inverse lerp lgamma logaddexp logcumsumexp
    logdet logit loss mvlgamma nanmean nanquantile nansum pdist pinverse polygamma quantile sinc
    slogdet solve svdvals tensordot trace trapezoid xlogy
    fft ifft irfft istft rfft spectrogram stft grid"""

LONG_SUMS = "mean norm normalization std sum var"
SHORT_SUM = 32  # the root of a length up to which the last bits cover that


@functools.cache
def _has_word(name: str, words: str) -> bool:
    """For names like `max_pool2d`, `LayerNormalization` and `tf.math.reduce_sum`."""
    parts = [part.lower() for part in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return not {*words.split()}.isdisjoint([*parts, "".join(parts[-2:])])


def rounds(name: str) -> bool:
    """Whether a function or layer of this name computes, rather than moves or compares values."""
    return _has_word(name, ROUNDING)


def saturates(name: str) -> bool:
    return _has_word(name, SATURATING)


class Rounding:
    def __init__(self, seed: int, exact: Collection[float]) -> None:
        """`exact` are numbers that the model tests for, which must reach that test as they are."""
        self.random, self.exact = np.random.default_rng(seed), np.array([*exact], np.float32)

    def _errors(self, shape: tuple[int, ...]) -> np.ndarray:
        return (2 * self.random.random(shape, np.float32) - 1) * np.float32(LAST_BITS)

    def before(self, name: str, array: np.ndarray, has_weights: bool) -> np.ndarray:
        """The input of a step that rounds. Without weights, it may be exact on whole numbers."""
        errors = self._errors(array.shape)
        if _has_word(name, LONG_SUMS) and not _has_word(name, "batch") and array.size:
            # A sum's error grows with the root of its length, and is not averaged away.
            length = array.size / len(np.atleast_1d(array))
            errors = (errors + self._errors(())) * np.float32(max(1, length**0.5 / SHORT_SUM))
        moved = np.asarray(array * (1 + errors))
        if has_weights:
            return moved
        whole = (array == array.round()) & (np.abs(array) < MAX_COUNT)
        return np.where(whole | np.isin(array, self.exact), array, moved)

    def after(self, array: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """The result of a step that saturates."""
        return np.asarray(array + self._errors(array.shape) * np.float32(scale / 4))
