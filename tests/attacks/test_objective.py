"""How copies and members make one objective."""

import pytest
import toys
from attack_helpers import assert_close, autograd_gradient, differing, gradient

import epsball as eb
from epsball import parts


def test_dem_and_ensembles_average_logits(monkeypatch):
    first, second = toys.mixer(), toys.cnn()
    images, labels = toys.problem(first, 4)
    assert_close(
        gradient("bim", [first, second], images, labels),
        autograd_gradient(lambda x: (first(x) + second(x)) / 2, images, labels),
    )
    monkeypatch.setattr(parts.DiversityEnsemble, "__call__", lambda self, x, at: x / (1 + at.copy.view(-1, 1, 1, 1)))
    expected = autograd_gradient(lambda x: (first(x) + first(x / 2)) / 2, images, labels)
    assert_close(gradient("bim+dem(copies=2)", first, images, labels), expected)


def test_an_ensemble_takes_each_edit_where_it_fits_and_counts_every_member():
    probabilities = toys.Wrapped(toys.resnet(), after=lambda logits: logits.softmax(1))
    images, labels = toys.problem(toys.vit())
    runs = [
        eb.attack([toys.vit(), other], images, labels, "mim+pna+ma+tr", passes=8, precision="fp32")
        for other in (toys.resnet(), probabilities)
    ]
    assert runs[0].queries.tolist() == [8] * 8
    assert runs[0].attack.search.steps == 4
    assert differing(runs[0].images, runs[1].images) < 0.01
    with pytest.raises(eb.EpsballError, match="no attention"):
        eb.attack([toys.cnn(), toys.resnet()], images, labels, "pna")
    with pytest.raises(eb.EpsballError, match="same classes"):
        eb.attack([toys.cnn(), toys.cnn(4)], images)
