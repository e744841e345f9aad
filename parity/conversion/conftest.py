import pytest

from parity.conversion.porting import VERSIONS


@pytest.fixture(params=VERSIONS, scope="session")
def k(request):
    """Keras 3, then Keras 2."""
    return VERSIONS[request.param]
