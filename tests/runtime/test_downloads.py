import pytest
from huggingface_hub import constants

from epsball.runtime.downloads import limit_hub_timeout


@pytest.mark.parametrize(("asked", "used"), [(10, 10), (1_500_000_000, 86_400)])
def test_only_a_timeout_that_sockets_would_refuse_is_shortened(monkeypatch, asked, used):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", asked)
    limit_hub_timeout()
    assert used == constants.HF_HUB_ETAG_TIMEOUT
