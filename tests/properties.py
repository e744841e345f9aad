"""What the property tests share."""

import math

from hypothesis import settings


def examples(count):
    """So many in a full run of a property test, and as many fewer as the profile asks for."""
    share = settings.default.max_examples / settings.get_profile("seeded").max_examples
    return settings(max_examples=math.ceil(count * share))
