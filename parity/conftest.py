import numpy as np
import pytest
from PIL import Image

from ports.runs.recipes import RECIPES


@pytest.fixture(params=RECIPES)
def model(request):
    return request.param


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three class folders of textured JPEG and PNG files, smaller and larger than any input."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name in ("10", "2", "ant"):
        (root / name).mkdir()
        for index, suffix in enumerate(("jpg", "png", "jpg", "png", "jpg")):
            shape = *random.integers(17, 120, 2), 3
            picture = Image.fromarray(random.integers(0, 256, shape, dtype=np.uint8))
            picture.convert("L" if index == 3 else "RGB").save(root / name / f"{index}.{suffix}")
    return root
