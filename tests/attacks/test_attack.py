"""Budgets of steps and passes."""

import pytest
import toys
from attack_helpers import fast_model_of

import epsball as eb
from epsball.attacks.attack import describe
from epsball.core.threats import L0, Linf


@pytest.mark.parametrize(
    "attack", ["auto", "mim", "bsr(copies=4)+si(copies=2)", "vmi", "mef(samples=4)", "apgd", "pgd(restarts=2)"]
)
@pytest.mark.parametrize("passes", [16, 41])
def test_a_budget_of_passes_is_kept_and_recorded(attack, passes):
    model, calls = toys.cnn(), []
    images, labels = toys.problem(model, 6)
    model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0]) * inputs[0].requires_grad))
    result = eb.attack(model, images, labels, attack, passes=passes, eps=0.002)
    assert passes - 8 < result.queries.max() <= passes
    assert sum(calls) <= 6 * passes + 2  # two more show whether the model has gradients
    assert result.cells[0]["passes"] == result.queries.double().mean()
    assert result.cells[0]["seconds"] > 0


def test_too_few_passes_are_refused():
    with pytest.raises(eb.EpsballError, match="costs more than 10 passes"):
        eb.attack(toys.cnn(), toys.pictures(2), None, "bsr", passes=10)


@pytest.mark.parametrize(
    ("attack", "steps", "step_size"),
    [
        ("mim", 7, 0.5),
        ("fgsm", 1, None),
        ("fgsm(restarts=2)+di", 1, None),
        ("mim(steps=3)", 3, 0.5),
        ("mim(step_size=0.1)", 7, 0.1),
        ("mim(passes=4)", 10, 0.5),
        (eb.Attack(name="fgsm"), 7, 0.5),
    ],
)
def test_a_jobs_steps_leave_alone_what_an_attack_has_set(attack, steps, step_size):
    search = eb.parse_attack(attack).with_steps(7, 0.5).search
    assert (search.steps, search.step_size) == (steps, step_size)


def test_the_description_keeps_the_keys_that_released_folders_have():
    keys = ["type", "search", "objective", "restarts", "rivals", "passes", "name"]
    assert list(describe(eb.parse_attack("mim(steps=3)"))) == keys


@pytest.mark.parametrize(
    ("attack", "threat", "access", "obstacle"),
    [
        ("cw", Linf(0.1), {}, "works with `norm='l2'`"),
        ("pgd", L0(3), {}, "does not work under l0"),
        ("mim+se", Linf(0.1), {}, "blocks"),
        ("pgd", Linf(0.1), {"access": "scores"}, "needs gradients"),
    ],
)
def test_obstacles(attack, threat, access, obstacle):
    fast_model = fast_model_of(eb.load(toys.cnn(), capabilities=access), toys.pictures(2))
    assert obstacle in eb.parse_attack(attack).obstacle(fast_model, threat)
    assert eb.parse_attack("square").obstacle(fast_model, Linf(0.1)) is None


def test_steps_that_cannot_reach_the_edge_get_a_warning():
    model, images = toys.cnn(), toys.pictures(2)
    short, enough = (eb.attack(model, images, None, f"bim(steps=4,share={share})") for share in (0.24, 0.25))
    assert "less than eps" in short.warnings[0]
    assert not enough.warnings
