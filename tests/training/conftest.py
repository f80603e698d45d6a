import pytest

import epsball as eb
from epsball import parts
from epsball.attacks import catalogue


@pytest.fixture(scope="module", autouse=True)
def short_square():
    """Every run ends in an evaluation, whose 5,000 steps of Square are tested elsewhere."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(catalogue.BASES, "square", catalogue.Base("", eb.Attack(parts.Square(steps=2))))
        yield
