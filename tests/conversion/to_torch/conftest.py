import pytest

from tests.conversion.to_torch.porting import VERSIONS


@pytest.fixture(params=VERSIONS, scope="session")
def k(request):
    """Keras 3, then Keras 2."""
    return VERSIONS[request.param]
