"""The mask, alone and with exits, against the equations of Lyu et al. (2024)."""

import pytest
import torch
import toys
from attack_helpers import fast_model_of
from torch.nn import functional as F

import epsball as eb
from epsball import parts


def masks_seen(model, images, demon, rng):
    """Each block's mask, read from the zeros that reach its first norm."""
    fast_model, seen = fast_model_of(model, images), []
    hooks = [block.norm1.register_forward_pre_hook(lambda _, x: seen.append(x[0] != 0)) for block in model[1].blocks]
    with torch.no_grad(), demon.applied(fast_model, toys.a_pass(images, rng=rng)):
        fast_model(images)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen).float()


@pytest.mark.parametrize(("probability", "keep"), [(0.7, 0.8), (0.3, 0.5), (1, 0.9)])
def test_mask_statistics(probability, keep):
    rng, demon = eb.Rng.seeded(0, torch.arange(2000)), parts.MaxwellsDemon(probability, keep)
    masks = masks_seen(toys.mixer(), toys.pictures(2000), demon, rng).flatten(2)
    gated = masks.mean(2) < 1
    assert gated.float().mean() == pytest.approx(probability, abs=0.02)
    assert masks[gated].mean() == pytest.approx(keep, abs=0.002)
    # Independent elements give a binomial spread, and independent blocks a product of probabilities.
    assert masks[gated].sum(1).var() == pytest.approx(384 * keep * (1 - keep), rel=0.1)
    assert (gated[0] & gated[1]).float().mean() == pytest.approx(probability**2, abs=0.03)
    both = gated[0] & gated[1]
    assert (masks[0, both] * masks[1, both]).mean() == pytest.approx(keep**2, abs=0.005)


def test_each_step_gets_new_masks():
    model, seen = toys.mixer(), []
    model[1].blocks[0].norm1.register_forward_pre_hook(lambda _, x: seen.append(x[0] == 0))
    eb.attack(model, toys.pictures(1), None, "bim+ma(probability=1)", steps=5)
    assert len({tuple(mask.flatten().tolist()) for mask in seen if mask.any()}) == 5


@pytest.mark.parametrize("exits", ["", "se", "se(combine=losses)", "tr", "tr(combine=gradients)"])
def test_gradient_follows_the_equations(exits):
    model = toys.mixer()
    images, labels = toys.problem(model, 6)
    mixer, rng, heads = model[1], eb.Rng.seeded(0, torch.arange(6)), eb.fit_heads(model, images)
    masks = masks_seen(model, images, parts.MaxwellsDemon(), rng.at(0, 0, 0).at("edit", 0))

    x = images.clone().requires_grad_()
    tokens, logits = mixer.stem(model[0](x)), []
    for index, block in enumerate(mixer.blocks):
        tokens = block(tokens * masks[index])  # the whole input, skip path included, with no rescaling
        pooled = mixer.norm(tokens).mean(1)
        own = not exits.startswith("tr") or index == 2
        logits.append(mixer.head(pooled) if own else pooled @ heads.weight[index] + heads.bias[index])

    def gradient_of(scores):
        return torch.autograd.grad(F.cross_entropy(scores, labels, reduction="sum"), x, retain_graph=True)[0]

    if exits in ("", "se"):
        expected = gradient_of(sum(logits) / 3 if exits else logits[-1])  # equation 5
    elif "gradients" in exits:  # algorithm 1
        expected = sum(g / g.abs().sum((1, 2, 3), keepdim=True) for g in map(gradient_of, logits)) / 3
    else:  # equation 7
        expected = sum(map(gradient_of, logits)) / 3

    attack = eb.parse_attack("bim+ma")
    if exits:
        parsed = eb.parse_attack(f"bim+{exits}").objective.exits
        attack += parts.TokenRefinement(parsed.combine, (heads,)) if exits.startswith("tr") else parsed
    value = attack.objective.read(fast_model_of(model, images), images, toys.a_pass(images, labels, rng), gradient=True)
    torch.testing.assert_close(value.gradient, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


def test_on_a_vit_the_skip_path_is_left_alone():
    rng, images = eb.Rng.seeded(0, torch.arange(50)), toys.pictures(50)
    assert masks_seen(toys.vit(), images, parts.MaxwellsDemon(), rng).all()
    assert not masks_seen(toys.vit(), images, parts.MaxwellsDemon(site="input"), rng).all()
