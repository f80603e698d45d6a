"""The defaults follow from the model and the data, and no class is given up."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import toys
from tiny_runs import train
from torch import nn

import epsball as eb
from epsball.training import job
from epsball.training.balance import Balance
from epsball.training.defaults import suited_plan
from epsball.training.plan import Choices, Facts, make_plan

OPEN = Choices("auto", "4/255", "linf", *[None] * 7, 0.0, "auto", None, None, None, 0)
FINE_TUNED = Facts(
    fresh=False,
    new_head=False,
    convolves=True,
    row_length=7.3,
    classes=4,
    real=1013,
    generated=0,
    values=3 * 64 * 64,
    grey=False,
)
CIFAR = replace(FINE_TUNED, fresh=True, classes=10, real=49_000)


def settings(facts, **choices):
    plan = suited_plan(replace(OPEN, **choices), facts)
    (phase,) = plan.phases
    return phase.search.steps, phase.epochs, plan.batch_size, plan.augment


def rate(facts=FINE_TUNED, **choices):
    return suited_plan(replace(OPEN, **choices), facts).learning_rate


def test_the_defaults_follow_from_the_job_and_give_way_to_options():
    assert settings(CIFAR) == (1, 10, 128, "flip")
    assert settings(replace(CIFAR, fresh=False)) == (2, 10, 128, "flip")
    assert settings(FINE_TUNED) == (2, 10, 32, "crop")
    assert settings(replace(FINE_TUNED, real=200, grey=True)) == (2, 25, 16, "none")
    assert settings(CIFAR, steps=5, epochs=3, batch_size=7, augment="none") == (5, 3, 7, "none")


def test_trained_weights_move_less_where_there_is_less_need_time_or_data():
    assert (rate(), rate(replace(FINE_TUNED, row_length=0.73))) == (0.04, 0.004)
    assert max(rate(eps="1/255"), rate(epochs=1), rate(replace(FINE_TUNED, classes=1000))) <= 0.01
    assert rate(eps=4 / 255 * FINE_TUNED.values**0.5, norm="l2") == rate()
    assert (rate(learning_rate=0.3), rate(optimiser="adamw")) == (0.3, 1e-4)


def test_the_papers_regimes_keep_the_papers_settings():
    choices = replace(OPEN, recipe="fgsm-bim")
    assert suited_plan(choices, CIFAR) == make_plan(choices, CIFAR)


def test_a_run_that_began_with_format_1s_defaults_keeps_them(tmp_path):
    options = {"recipe": "auto", "batch_size": None, "steps": None, "out": tmp_path}
    with mock.patch.object(job, "suited_plan", make_plan):
        before = train(**options)
    again = train(**options)
    assert (again.history, again.summary["recipe"]) == (before.history, "n-fgsm+gce")
    assert train(**options, overwrite=True).summary["recipe"] == "pgd(steps=2)"


def test_a_rare_class_is_not_given_up():
    """Brightness tells the classes apart, with some overlap."""
    generator = torch.Generator().manual_seed(0)

    def draw(common, rare):
        labels = (torch.arange(common + rare) >= common).long()
        shades = 0.4 + 0.2 * labels + 0.08 * torch.randn(len(labels), generator=generator)
        return shades.clamp(0, 1).view(-1, 1, 1, 1).expand(-1, 3, 4, 4), labels

    def rare_accuracy(**options):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(48), nn.Linear(48, 2))
        result = eb.train(network, *data, eps=0.05, epochs=6, test=test, **options)
        return result.summary["classes"][1]["clean_accuracy"]

    data, test = draw(570, 30), eb.dataset(*draw(50, 50))
    assert rare_accuracy(balance="none") < 0.5 < 0.75 < rare_accuracy()


def test_a_hard_class_weighs_more_and_an_absent_one_keeps_its_logit():
    balance = Balance(torch.tensor([0.5, 0.5, 0.0]))
    labels = torch.arange(200) % 2
    balance.observe(torch.tensor([0.8, 0.2, 0.0]).log().expand(200, 3), labels)
    balance.end_epoch()
    easy, hard, absent = balance.weights.tolist()
    assert (hard / easy, absent) == pytest.approx((4**0.7, 1), rel=0.02)
    assert not balance.offsets.any()
    assert not balance.is_uneven


def test_the_report_has_each_class_before_and_after(tmp_path):
    result = train(test=eb.dataset(*toys.stripes(30, seed=4)), out=tmp_path)
    assert [one["images"] for one in result.summary["before"]["classes"]] == [10, 10, 10]
    assert "Robust before" in (tmp_path / "report.html").read_text()
