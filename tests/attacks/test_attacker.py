"""What every attack promises."""

import copy
import re
from dataclasses import dataclass

import pytest
import torch
import toys
from attack_helpers import fast_model_of

import epsball as eb
from epsball import parts
from epsball.attacks.attacker import Attacker
from epsball.attacks.catalogue import BASES
from epsball.core.threats import L2, Linf
from epsball.training.searches import NoisyFgsm

# Steps are cut down where the default would make the suite slow.
BASE_CASES = {name: {"attack": name} for name in ("fgsm", "bim", "pgd", "mim", "dim", "tim", "auto", "nim")}
BASE_CASES |= {f"{name}-l2": {"attack": name, "norm": "l2", "eps": 1.5} for name in ("fgsm", "pgd", "mim")}
BASE_CASES |= {
    f"{name}-{norm}": {"attack": name, "norm": norm, "eps": eps, "steps": steps}
    for name, steps in {
        "anneal": 15,
        "apgd": 20,
        "apgd-ce": 5,
        "apgd-dlr": 20,
        "apgd-t": 5,
        "fab": 10,
        "square": 300,
        "nes": 10,
    }.items()
    for norm, eps in {"linf": 24 / 255, "l2": 2.0}.items()
}
BASE_CASES |= {
    "cw": {"attack": "cw", "norm": "l2", "eps": 1.5, "steps": 120},
    "jsma": {"attack": "jsma", "norm": "l0", "eps": 12},
    "ddn": {"attack": "ddn", "norm": "l2", "eps": 1.5, "steps": 30},
    "apgd-l1": {"attack": "apgd-l1", "norm": "l1", "eps": 12, "steps": 20},
    "sigma-zero": {"attack": "sigma-zero", "norm": "l0", "eps": 30, "steps": 60},
    "sparse-rs": {"attack": "sparse-rs", "norm": "l0", "eps": 12, "steps": 300},
    **{name: {"attack": name, "steps": 30} for name in ("nearest", "deepfool", "fmn")},
    "cgba": {"attack": "cgba", "norm": "l2", "eps": 2.0, "steps": 300},
    "rays": {"attack": "rays", "steps": 300},
    "pdpgd": {"attack": "pdpgd", "steps": 200},
    "uap": {"attack": "uap", "steps": 20},
    "restarts": {"attack": "pgd(restarts=3)"},
}
BLOCK_CASES = {name: {"attack": name} for name in eb.PAPER_ATTACKS if name not in BASE_CASES}
BLOCK_CASES |= {name: {"attack": name} for name in ("mim+se(combine=losses)", "mim+tr(combine=gradients)")}

BLOCK_CASES |= {
    name: {"attack": name, "model": toys.vit}
    for name in (
        *("sim+noise(radius=0.2)", "vmi+ti(size=3)", "admix(copies=1)"),
        *("dem(copies=2,largest=1.1)", "mef(samples=2,radius=1)"),
        *("sia(copies=3)", "bsr(copies=3,blocks=1,degrees=5)", "ops(copies=3,fewest=0,most=1,radius=1)"),
        *("sgm", "bpa", "pna", "tgr", "fpr(spread=1)+ma+se", "mim+logit+fade+colour+turn(degrees=3)+compress"),
    )
}

every_base = pytest.mark.parametrize("case", BASE_CASES.values(), ids=list(BASE_CASES))
every_attack = pytest.mark.parametrize("case", (BASE_CASES | BLOCK_CASES).values(), ids=list(BASE_CASES | BLOCK_CASES))


def attack(model, images, labels, case, **options):
    given = {key: value for key, value in case.items() if key != "model"}
    return eb.attack(model, images, labels, **{"eps": 24 / 255, **given, **options})


def few_steps(case):
    """A search for the smallest change returns the clean images until it has fooled the model."""
    minimising = dict.fromkeys(("cw", "ddn", "fmn", "nearest"), 10)
    return {**minimising, "pdpgd": 150, "cgba": 100, "rays": 100, "sigma-zero": 30, "nes": 1}.get(case["attack"], 3)


def lengths(change, norm):
    return change.flatten(1).norm({"linf": torch.inf, "l2": 2, "l1": 1, "l0": 0}[norm], dim=1)


def keeps_the_contract(case):
    model = case.get("model", toys.mixer)()
    images, labels = toys.problem(model, 16)
    original = images.clone()
    result = attack(model, images, labels, case)
    assert torch.equal(images, original)
    assert result.images.shape == images.shape
    assert result.images.dtype == torch.float32
    assert not result.images.requires_grad
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert lengths(result.images - images, case.get("norm", "linf")).max() <= case.get("eps", 24 / 255) + 1e-6
    assert torch.equal(result.success, toys.answers(model, result.images) != labels)
    change = result.images - images
    noise = change.flatten(1)[:, torch.randperm(768, generator=torch.Generator().manual_seed(0))].view_as(change)
    assert result.success.sum() >= (toys.answers(model, (images + noise).clamp(0, 1)) != labels).sum() + 3, "too weak"


def test_every_base_is_under_contract():
    assert {re.match(r"[\w-]+", case["attack"])[0] for case in (BASE_CASES | BLOCK_CASES).values()} == set(BASES)


@every_attack
def test_fools_the_model_within_the_budget(case):
    keeps_the_contract(case)


def test_an_attack_that_does_nothing_fails_the_contract():
    @dataclass(frozen=True)
    class Idle(parts.Ascent):
        def step(self, state, problem, index):
            return state

    with pytest.raises(AssertionError, match="too weak"):
        keeps_the_contract({"attack": eb.Attack(Idle())})


@every_attack
def test_results_do_not_depend_on_the_batch_size(case):
    model = case.get("model", toys.mixer)().double()
    images = toys.pictures(5).double()
    labels = toys.answers(model, images)
    heads = eb.fit_heads(model, images[:2]) if "+tr" in case["attack"] else None
    runs = [
        attack(model, images, labels, case, steps=few_steps(case), heads=heads, batch_size=size) for size in (2, 16)
    ]
    assert not torch.equal(runs[0].images, images)
    torch.testing.assert_close(runs[1].images, runs[0].images, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["pgd", "mim-l2", "auto", "apgd-t-linf", "cw", "jsma", "uap", "restarts", "mim+tr+ma"])
def test_eps_zero_changes_nothing(name):
    case = (BASE_CASES | BLOCK_CASES)[name]
    model = toys.mixer()
    images, labels = toys.problem(model, 4)
    labels[0] = (labels[0] + 1) % 10
    result = attack(model, images, labels, case, eps=0)
    assert torch.equal(result.images, images)
    assert result.robust_accuracy == result.clean_accuracy == 0.75


@every_base
@pytest.mark.parametrize("shape", [(1, 38, 55), (3, 16, 64)])
def test_any_shape_is_kept(case, shape):
    model = toys.cnn(channels=shape[0])
    images, labels = toys.problem(model, 2, shape)
    result = attack(model, images, labels, case, steps=3)
    assert result.images.shape == images.shape


@every_base
def test_empty_all_wrong_and_ragged_batches(case):
    model = toys.cnn()
    images, labels = toys.problem(model, 5)
    empty = attack(model, images[:0], labels[:0], case, steps=2)
    assert empty.images.shape == (0, 3, 16, 16)
    assert empty.success.shape == (0,)
    wrong = attack(model, images, (labels + 1) % 10, case, steps=2, batch_size=4)
    assert wrong.success.all()
    assert (wrong.robust_accuracy, wrong.fooling_rate) == (0, None)


@every_base
def test_the_callers_mode_makes_no_difference(case):
    model = toys.cnn()
    images, labels = toys.problem(model, 4)
    outside = attack(model, images, labels, case, steps=few_steps(case), precision="fp32")
    assert not torch.equal(outside.images, images)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), torch.autocast("cpu"):
            inside = attack(
                copy.deepcopy(model), images.clone(), labels.clone(), case, steps=few_steps(case), precision="fp32"
            )
        assert torch.equal(inside.images, outside.images)


@every_base
def test_targeted_attacks_reach_their_target(case):
    model = toys.cnn()
    images, labels = toys.problem(model, 12)
    targets = model(images).topk(3).indices[:, 2]
    result = attack(model, images, labels, case, targets=targets)
    assert torch.equal(result.success, toys.answers(model, result.images) == targets)
    assert result.success.sum() >= 3


@pytest.mark.parametrize("name", ["pgd", "dim", "mim+ma"])
def test_the_seed_decides_the_draws(name):
    model = toys.mixer()
    images, labels = toys.problem(model, 4)
    first, again, other = (eb.attack(model, images, labels, name, seed=seed).images for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@every_attack
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_on_cuda(case, precision):
    keeps_the_contract(case | {"device": "cuda", "precision": precision})


@dataclass(frozen=True)
class Returning(eb.Search):
    """Answers with a function of the problem, and says nothing of margins."""

    steps: int = 1
    answer: object = None

    def init(self, problem):
        return eb.SearchState(problem.clean, problem.unknown_margin())

    def step(self, state, problem, index):
        return eb.SearchState(self.answer(problem), state.margin)


def outcome_of(search, threat, **options):
    model = toys.cnn()
    images, labels = toys.problem(model)
    attacker = Attacker(fast_model_of(model, images), eb.Attack(search), threat, **options)
    return attacker(images, eb.Goal(labels), torch.arange(len(images)))


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(
    ("answer", "threat", "error"),
    [
        (lambda problem: (problem.clean + 8.01 / 255).clamp(0, 1), Linf(8 / 255), "left its budget"),
        (lambda problem: problem.clean.add_(0.5).clamp_(0, 1), Linf(8 / 255), "left its budget"),
        (lambda problem: problem.clean.lerp(problem.project(problem.clean * 0), 1.002), L2(0.5), "left its budget"),
        (lambda problem: problem.clean + 0.01, Linf(8 / 255), r"outside \[0, 1\]"),
        (lambda problem: problem.clean - 0.01, Linf(8 / 255), r"outside \[0, 1\]"),
        (lambda problem: problem.clean / problem.clean * 0, Linf(1), "not finite"),
    ],
)
def test_an_answer_outside_the_threat_is_refused(answer, threat, error, quantize):
    with pytest.raises(eb.EpsballError, match=error):
        outcome_of(Returning(answer=answer), threat, quantize=quantize)


@pytest.mark.parametrize("eps", [1e-4, 0.5, 50])
def test_the_rounding_of_floats_on_large_images_is_not_refused(eps):
    model = toys.plain()
    images, labels = toys.problem(model, 1, (3, 512, 512))
    attack = eb.attack(model, 0.25 + images / 2, labels, "fgsm", eps=eps, norm="l2")
    assert lengths(attack.images - (0.25 + images / 2), "l2") == pytest.approx(eps, rel=0.2)


def test_a_search_can_say_that_it_leaves_the_ball():
    assert (outcome_of(NoisyFgsm(), Linf(0.03)).images - toys.pictures(8)).abs().max() > 0.08


def test_the_successes_of_a_search_that_reports_no_margin_still_count():
    def fgsm(problem):
        return problem.project(problem.clean + problem.gradient(problem.clean).gradient.sign())

    outcome = outcome_of(Returning(answer=fgsm), Linf(0.005), white_box=True)
    model = toys.cnn()
    assert torch.equal(outcome.solved, toys.answers(model, outcome.images) != toys.problem(model)[1])
    assert 0 < outcome.solved.sum() < 8


def test_only_our_own_parts_are_storable():
    class Mine(Linf):
        pass

    def is_storable(attack, threat):
        return Attacker(None, eb.parse_attack(attack), threat).is_storable

    assert is_storable("mim+ma+tr", Linf(0.1))
    assert not is_storable("mim", Mine(0.1))
    assert not is_storable(eb.Attack(Returning()), Linf(0.1))
    assert not is_storable(eb.Attack() + (lambda logits, goal: logits[:, 0]), Linf(0.1))
