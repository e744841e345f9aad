"""Other values for a model's hyper-parameters, which its constructor is likely to take."""

import math
from dataclasses import dataclass

Numbers = dict[str, int | float]

TRIALS = 3
SMALL_COUNT = 6  # an integer below it is tried at the nearest ones
MAX_SMALL_TRIAL = 7  # since it may be a depth
MAX_ALIGNMENT = 32
CANDIDATES = 32  # on each side of the value that is aimed at
# To the source's value, one for each trial.
AROUND, SMALLER, LARGER = (0.6, 1.4, 0.8), (0.2, 0.4, 0.3), (1.2, 1.5, 1.35)


@dataclass(frozen=True)
class Range:
    """The values that one argument takes."""

    ratios: tuple[float, ...]
    tied: bool = False  # it goes on dividing, or being a multiple of, the other tied ones
    aligned: bool = False  # it keeps its factors of two, for code that halves or groups a size


@dataclass
class Chooser:
    usual: Numbers
    ranges: dict[str, Range]
    avoided: set[int]  # the lengths of the inputs' axes: equal sizes may take other steps

    def trials(self, varied: list[str]) -> list[Numbers]:
        """In each, every varied number differs from its usual value, and from its earlier ones."""
        found: list[Numbers] = []
        for turn in range(TRIALS):
            trial: Numbers = {}
            for name in sorted(varied, key=self.usual.__getitem__):  # divisors first
                value, ratio = self.usual[name], self.ranges[name].ratios[turn]
                if isinstance(value, float):
                    trial[name] = _other_float(value, ratio * (1 - len(trial) / 50))
                else:
                    aim = value + 0.25 if value < SMALL_COUNT else value * ratio
                    earlier = [each[name] for each in found]
                    trial[name] = self._integer(name, aim, trial, varied, earlier)
            found.append(trial)
        return found

    def _integer(
        self, name: str, aim: float, trial: Numbers, varied: list[str], earlier: list[float]
    ) -> int:
        value, own = int(self.usual[name]), self.ranges[name]
        integers = {n: size for n, size in self.usual.items() if isinstance(size, int) and size > 1}
        tied = {n: size for n, size in integers.items() if own.tied and self.ranges[n].tied}
        divisors = [n for n, size in tied.items() if _divides(size, value)]
        step = math.lcm(*(int(trial.get(n, tied[n])) for n in divisors))
        if own.aligned and value >= SMALL_COUNT:
            step *= math.gcd(value // math.lcm(*map(tied.__getitem__, divisors)), MAX_ALIGNMENT)
        first = max(2, round(aim / step) - CANDIDATES)  # an axis of length one is a special case
        multiples = [size for n, size in tied.items() if n not in varied and _divides(value, size)]
        related = [
            size for size in integers.values() if _divides(size, value) or _divides(value, size)
        ]
        # Two patches of an image stay two or more, even where they need not fit it exactly.
        now = integers | trial
        least = 2 * max(
            (now[n] for n, size in integers.items() if _divides(size, value)), default=0
        )
        larger = (size for n, size in integers.items() if n not in varied and _divides(value, size))
        most = min(larger, default=math.inf) / 2

        def drawbacks(size: int) -> tuple[float, ...]:
            misfits = sum(not _divides(size, multiple) for multiple in multiples)
            if not own.tied and varied == [name]:  # alone, it is to show that it has no ties
                misfits = sum(_divides(size, n) or _divides(n, size) for n in related)
                # Padding and rounding show only where a size leaves another remainder.
                if size % 2 == value % 2:
                    misfits += 1
                misfits += sum(_divides(size, length) for length in self.avoided)
            is_too_far = value < SMALL_COUNT and not own.tied and size > MAX_SMALL_TRIAL
            is_too_close = not least <= size <= most
            is_taken = size in {*self.avoided, *earlier}
            # A small count has little room to differ from the other numbers.
            sameness = (0.9 if value < SMALL_COUNT else value) if size in trial.values() else 0
            distance = abs(size - aim) + sameness
            return (
                size == value or is_too_far,
                misfits,
                is_too_close,
                size in earlier[-1:],
                is_taken,
                distance,
            )

        return min(range(first * step, (first + 2 * CANDIDATES) * step, step), key=drawbacks)


def _divides(small: int, large: int) -> bool:
    return 1 < small < large and large % small == 0


def _other_float(value: float, ratio: float) -> float:
    """A rate stays below one."""
    changed = value * ratio
    return float(f"{value / ratio if value < 1 <= changed else changed:.3g}")
