"""The mask and the exits, against a direct reading of the equations of Lyu et al. (2024)."""

import pytest
import torch
import torchvision
import toys
import transformers
from timm.models.convnext import ConvNeXt
from timm.models.deit import VisionTransformerDistilled
from torch.nn import functional as F

import epsball as eb
from epsball import parts
from epsball.models.diagnostics import diagnose
from epsball.models.fast.tuning import tune


def fast_model_of(model, images):
    return tune(diagnose(eb.load(model), images, "cpu"), "fp32")


def masks_seen(model, images, demon, rng):
    """Each block's mask, read from the zeros that reach its first norm."""
    surrogate, seen = fast_model_of(model, images), []
    hooks = [block.norm1.register_forward_pre_hook(lambda _, x: seen.append(x[0] != 0)) for block in model[1].blocks]
    with torch.no_grad(), demon.applied(surrogate, toys.a_pass(images, rng=rng)):
        surrogate(images)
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

    def slope(scores):
        return torch.autograd.grad(F.cross_entropy(scores, labels, reduction="sum"), x, retain_graph=True)[0]

    if exits in ("", "se"):
        expected = slope(sum(logits) / 3 if exits else logits[-1])  # equation 5
    elif "gradients" in exits:  # algorithm 1
        expected = sum(g / g.abs().sum((1, 2, 3), keepdim=True) for g in map(slope, logits)) / 3
    else:  # equation 7
        expected = sum(map(slope, logits)) / 3

    attack = eb.parse_attack("bim+ma")
    if exits:
        parsed = eb.parse_attack(f"bim+{exits}").objective.exits
        attack += parts.TokenRefinement(parsed.combine, (heads,)) if exits.startswith("tr") else parsed
    reading = attack.objective.read(
        fast_model_of(model, images), images, toys.a_pass(images, labels, rng), gradient=True
    )
    torch.testing.assert_close(reading.gradient, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


def test_on_a_vit_the_skip_path_is_left_alone():
    rng, images = eb.Rng.seeded(0, torch.arange(50)), toys.pictures(50)
    assert masks_seen(toys.vit(), images, parts.MaxwellsDemon(), rng).all()
    assert not masks_seen(toys.vit(), images, parts.MaxwellsDemon(site="input"), rng).all()


def hugging_face_vit():
    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=10, **sizes)
    return toys.randomised(transformers.ViTForImageClassification(config))


FAMILIES = {
    "mixer": toys.mixer,
    "resmlp": toys.resmlp,
    "gmlp": toys.gmlp,
    "vit": toys.vit,
    "distilled deit": lambda: toys.vit(VisionTransformerDistilled),
    "torchvision": lambda: toys.randomised(torchvision.models.VisionTransformer(16, 4, 3, 2, 24, 48, num_classes=10)),
    "transformers": hugging_face_vit,
    "resnet": toys.resnet,
    "torchvision resnet": lambda: toys.randomised(torchvision.models.resnet18(num_classes=10)),
    "convnext": lambda: toys.randomised(
        ConvNeXt(num_classes=10, depths=(1, 1, 1, 2), dims=(8,) * 4, patch_size=2, output_stride=8)
    ),
    "swin": toys.swin,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_every_part(family):
    model = eb.load(FAMILIES[family](), mean=0.5, std=0.25)
    images, labels = toys.problem(model)
    names = ("mim", "mim+ma", "mim+se", "mim+sgm", "mim+bpa", "mim+tr+ma")
    results = [eb.attack(model, images, labels, name, eps=0.1, steps=4) for name in names]
    assert all(result.success.any() for result in results)
    assert len({result.images.sum().item() for result in results}) == len(names)
    assert any("No heads were given" in text for text in results[-1].warnings)


def test_a_model_without_blocks_is_refused():
    with pytest.raises(eb.EpsballError, match="--blocks"):
        eb.attack(toys.cnn(), toys.pictures(2), None, "mim+ma")


@pytest.mark.parametrize("blocks", ["body", "body.*", "body.0, body.1, body.2"])
def test_blocks_can_be_named(blocks):
    model = eb.load(toys.randomised(toys.Homemade()), blocks=blocks)
    images, labels = toys.problem(model)
    assert fast_model_of(model, images).blocks.modules == tuple(model.network.body)
    names = ("mim", "mim+ma", "mim+se", "mim+tr", "mim+sgm")
    assert len({eb.attack(model, images, labels, name).images.sum().item() for name in names}) == len(names)
    with pytest.raises(eb.EpsballError, match="Did you mean 'body'"):
        eb.load(model, blocks="bdy")


def test_exits_are_refused_where_rows_mix_after_the_blocks():
    model = toys.Wrapped(toys.mixer(), after=lambda logits: logits - logits.mean(0))
    with pytest.raises(eb.EpsballError, match="cannot read the blocks"):
        eb.attack(model, toys.pictures(2), None, "mim+se")


def test_heads_are_saved_and_tied_to_their_model(tmp_path):
    model = toys.mixer()
    images, labels = toys.problem(model)
    heads = eb.fit_heads(model, toys.pictures(8, seed=3))
    heads.save(tmp_path / "heads.safetensors")
    loaded = eb.attack(model, images, labels, "mim+tr", heads=tmp_path / "heads.safetensors")
    assert torch.equal(loaded.images, eb.attack(model, images, labels, "mim+tr", heads=heads).images)
    assert heads.fingerprint() in str(loaded.summary["attacks"])
    assert not loaded.warnings
    with pytest.raises(eb.EpsballError, match="fitted to the weights"):
        eb.attack(toys.randomised(model, seed=9), images, labels, "mim+tr", heads=heads)


@pytest.mark.data
@pytest.mark.parametrize("to", ["labels", "outputs"])
def test_heads_beat_the_models_own_head_on_unseen_images(real, to):
    from epsball.attacks.edits.exits import read_blocks

    model = eb.load(f"{real}/models/nets.py:cifar_mixer")
    heads = eb.fit_heads(model, eb.dataset(real / "cifar10", split="train", limit=2000), to=to)
    images, labels = eb.dataset(real / "cifar10", limit=400).tensors()
    with torch.no_grad():
        own, features = read_blocks(fast_model_of(model, images), images)
    accuracy = [(logits.argmax(2) == labels).float().mean() for logits in (heads(features[:-1]), own[:-1])]
    assert accuracy[0] > accuracy[1] + 0.02


@pytest.mark.parametrize(("text", "same"), [("DIM", "mim+di"), (" Mim + TI ", "tim"), ("mim+ma+se", "bim+se+mi+ma")])
def test_spellings_of_one_attack(text, same):
    assert eb.parse_attack(text) == eb.parse_attack(same)


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("mimm", "Did you mean 'mim'"),
        ("ma", "mim\\+ma"),
        ("mim+se+tr", "not both"),
        ("dim+di", "twice"),
        ("mim+ma(kep=0.5)", "Did you mean 'keep'"),
        ("mim+ma(keep=2)", "keep must lie in"),
        ("mim(steps=1.5)", "whole number"),
        ("mim+", "Write it like"),
    ],
)
def test_bad_attack_strings_name_the_cure(text, cure):
    with pytest.raises(eb.EpsballError, match=cure):
        eb.parse_attack(text)


def test_the_paper_has_24_different_attacks():
    assert len({eb.parse_attack(name) for name in eb.PAPER_ATTACKS}) == 24
