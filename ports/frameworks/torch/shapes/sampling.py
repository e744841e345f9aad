"""Functions that draw random numbers."""

from ports.frameworks.torch.shapes.rules import Amount, Context, Operand, rule


@rule("randperm")
def permutation(context: Context, n: Amount, **options: object) -> tuple[Amount, ...]:
    return (n,)


@rule("randint")
def integers(
    context: Context, low: Amount, high: Amount, size: list[Amount], **options: object
) -> tuple[Amount, ...]:
    return tuple(size)


@rule("multinomial")
def classes(
    context: Context, x: Operand, num_samples: Amount, *rest: object, **options: object
) -> tuple[Amount, ...]:
    return x.with_axis(-1, num_samples)
