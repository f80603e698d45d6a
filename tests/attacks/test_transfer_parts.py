"""The transfer catalogue: against torchattack where that is deterministic, and otherwise against the papers' words."""

import copy
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchattack
import torchvision
import toys
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional as F

import epsball as eb
from epsball import parts
from epsball.attacks.catalogue import MODIFIERS
from epsball.models.diagnostics import diagnose
from epsball.models.fast.tuning import tune

EPS, STEP = 8 / 255, 1 / 255
VIEWS = [name for name, part in MODIFIERS.items() if isinstance(part, eb.View)]


def ours(model, images, labels, attack, steps=3):
    return eb.attack(model, images, labels, attack, eps=EPS, step_size=STEP, steps=steps, precision="fp32").images


def peer(kind, model, images, labels, steps=3, **options):
    attack = kind(copy.deepcopy(model), device=torch.device("cpu"), eps=EPS, alpha=STEP, steps=steps, **options)
    return attack(images, labels).detach()


def differing(first, second):
    return float(((first - second).abs() > 1e-6).float().mean())


def gradient(attack, model, images, labels, at=None):
    surrogate = tune(diagnose(eb.load(model), images, "cpu"), "fp32")
    at = at or toys.a_pass(images, labels)
    return eb.parse_attack(attack).objective.read(surrogate, images, at, gradient=True).gradient


def slope(forward, images, labels):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(forward(images), labels, reduction="sum"), images)[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * float(expected.detach().abs().max()))


def bottlenecks():
    torch.manual_seed(0)
    return torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [2, 2, 2, 2], 10, width_per_group=4).eval()


@pytest.mark.parametrize(
    ("attack", "kind", "options"),
    [("sgm", torchattack.SGM, {}), ("bpa(start=0.63)", torchattack.BPA, {})],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_backward_edits_equal_torchattack(attack, kind, options):
    model = bottlenecks()
    images, labels = toys.problem(model, 2, (3, 32, 32))
    expected = peer(kind, model, images, labels, steps=1, hook_cfg="resnet50", **options)
    # The peer's soft pooling gives the padding a share, which shows at the top and left edges.
    assert differing(ours(model, images, labels, attack, 1)[..., 6:, 6:], expected[..., 6:, 6:]) < 2e-3
    assert differing(ours(model, images, labels, "mim", 1), expected) > 0.05


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pna_equals_torchattack():
    model = toys.randomised(VisionTransformer(16, 4, num_classes=10, embed_dim=16, depth=12, num_heads=2))
    images, labels = toys.problem(model, 2)
    fused = ours(model, images, labels, "mim+pna")
    for block in model.blocks:
        block.attn.fused_attn = False  # or the peer's hooks are never called
    options = {"hook_cfg": "vit_base_patch16_224", "pna_patchout": False}
    expected = peer(torchattack.PNAPatchOut, model, images, labels, **options)
    assert differing(fused, expected) < 2e-3
    assert differing(ours(model, images, labels, "mim+pna"), expected) < 2e-3
    assert differing(ours(model, images, labels, "mim"), expected) > 0.05


def test_variance_tuning_equals_torchattack_given_the_same_noise(monkeypatch):
    model = toys.mixer()
    images, labels = toys.problem(model, 2)
    draws, noise = [], eb.Position.noise
    monkeypatch.setattr(eb.Position, "noise", lambda *given: draws.append(noise(*given)) or draws[-1].clone())
    result = ours(model, images, labels, "vmi")
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, low, high: draws.pop(0))
    assert draws[0].abs().max() == pytest.approx(1.5 * EPS, rel=0.01)
    assert differing(result, peer(torchattack.VMIFGSM, model, images, labels)) < 2e-3


def test_nesterov_and_scale_invariance_follow_the_paper():
    model = toys.mixer()
    images, labels = toys.problem(model, 4)
    current, velocity = images, torch.zeros_like(images)
    for _ in range(3):
        total = sum(slope(lambda x, i=i: model(x / 2**i), current + STEP * velocity, labels) for i in range(5))
        velocity = velocity + total / total.abs().mean((1, 2, 3), keepdim=True)
        current = (current + STEP * velocity.sign()).clamp(0, 1)
    assert differing(ours(model, images, labels, "sim"), current) < 2e-3
    assert eb.parse_attack("mim+ni") == eb.parse_attack("nim")


def test_flat_region_samples_are_nudged_by_their_own_gradients():
    model = toys.mixer()
    images, labels = toys.problem(model, 4)
    current, memory = images, torch.zeros_like(images)
    for _ in range(3):
        found = slope(model, current + 0.5 * EPS * memory, labels)
        memory = found / found.abs().mean((1, 2, 3), keepdim=True) - 0.9 * memory
        current = (current + STEP * found.sign()).clamp(0, 1)
    assert differing(ours(model, images, labels, "bim+mef(samples=3,radius=0,nudge=0.5)"), current) < 2e-3


def test_dem_and_ensembles_average_logits(monkeypatch):
    first, second = toys.mixer(), toys.cnn()
    images, labels = toys.problem(first, 4)
    assert_close(
        gradient("bim", [first, second], images, labels), slope(lambda x: (first(x) + second(x)) / 2, images, labels)
    )
    monkeypatch.setattr(parts.DiversityEnsemble, "__call__", lambda self, x, at: x / (1 + at.copy.view(-1, 1, 1, 1)))
    expected = slope(lambda x: (first(x) + first(x / 2)) / 2, images, labels)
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


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("shape", [(1, 28, 44), (3, 5, 3)])
def test_every_view_keeps_any_shape(name, shape):
    model = toys.cnn(channels=shape[0])
    images, labels = toys.problem(model, 2, shape)
    result = eb.attack(model, images, labels, f"mim+{name}(copies=2)", steps=2)
    assert result.images.shape == images.shape
    assert result.queries.tolist() == [4, 4]
    assert (result.images != images).any()


def test_block_shuffle_moves_every_pixel_once():
    images = torch.arange(24 * 36.0).double().view(1, 1, 24, 36).expand(50, 1, -1, -1)
    seen = parts.BlockShuffle(degrees=0)(images, toys.a_pass(images))
    torch.testing.assert_close(seen.flatten(1).sort().values, images.flatten(1))
    assert len({tuple(row) for row in seen.round().flatten(1).tolist()}) == 50


def test_sia_keeps_each_block_in_its_place():
    images = toys.pictures(400, (1, 12, 12)).double() + 1
    seen = parts.StructureInvariance(blocks=1)(images, toys.a_pass(images))

    def share(expected):
        return float(((seen - expected).abs().amax((1, 2, 3)) < 1e-9).float().mean())

    assert [share(images.flip(axes)) for axes in ([2], [3], [2, 3])] == pytest.approx([0.1] * 3, abs=0.05)
    assert share(images) < 0.05


def test_admix_takes_another_class_and_patchout_hides_the_perturbation():
    images, labels = torch.zeros(200, 1, 28, 28), torch.arange(200) % 3
    others = (torch.arange(3.0).view(3, 1, 1, 1).expand(3, 1, 28, 28), torch.arange(3))
    mixed = parts.Admix(portion=1, others=others)(images, toys.a_pass(images, labels))[:, 0, 0, 0]
    assert {(int(own), int(other)) for own, other in zip(labels, mixed, strict=True)} == {
        (own, other) for own in range(3) for other in range(3) if own != other
    }
    shown = parts.PatchOut()(images + 1, toys.a_pass(images))
    assert shown.sum((1, 2, 3)).tolist() == [130 * 4] * 200


def test_tgr_drops_each_images_own_extreme_tokens():
    model, seen = toys.vit(), []
    images, labels = toys.problem(model, 3)
    model[1].blocks[0].norm2.register_forward_hook(
        lambda _, __, out: out.register_hook(seen.append) and None if out.requires_grad else None
    )
    gradient("bim+tgr", model, images, labels)
    assert ((seen[-1] == 0).sum(1) == 2).all()


def test_fpr_carries_each_branchs_output_into_the_next_pass():
    model = toys.vit()
    images, labels = toys.problem(model, 3)
    surrogate, at = tune(diagnose(eb.load(model), images, "cpu"), "fp32"), toys.a_pass(images, labels)
    outputs, branch = [], model[1].blocks[0].attn
    for _ in range(2):
        with (
            parts.ForwardRefinement().applied(surrogate, at),
            branch.register_forward_hook(lambda *seen: outputs.append(seen[-1])),
        ):
            surrogate(images)
    assert_close(outputs[1], 1.3 * outputs[0])


@pytest.mark.parametrize(
    "build",
    [toys.swin, lambda: toys.randomised(torchvision.models.VisionTransformer(16, 4, 3, 2, 24, 48, num_classes=10))],
)
def test_attention_edits_reach_other_transformers(build):
    model = build()
    images, labels = toys.problem(model, 4)
    assert_close(gradient("bim", model, images, labels), slope(model, images, labels))
    assert len({gradient(name, model, images, labels).sum().item() for name in ("bim", "bim+pna", "tgr", "fpr")}) == 4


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


@pytest.mark.parametrize("build", [toys.cnn, toys.mixer, toys.vit, toys.resnet])
@pytest.mark.parametrize("eps", [0.005, 0.02])
def test_auto_never_makes_its_source_look_safer_than_plain_mim(build, eps):
    model = eb.load(build(), size=16)
    images, labels = toys.problem(model, 24, (3, 96, 96))
    auto, mim = (eb.attack(model, images, labels, name, eps=eps) for name in ("auto", "mim"))
    assert auto.success.sum() >= mim.success.sum()
    assert "auto is" in " ".join(auto.summary["notes"])


def test_auto_takes_a_users_parts_in_place_of_its_own():
    attack = eb.attack(
        eb.load(toys.vit(), size=16), toys.pictures(2, (3, 96, 96)), None, "auto+zoom(largest=1)+ma"
    ).attack
    assert [view.largest for view in attack.objective.views if isinstance(view, parts.Zoom)] == [1]
    assert {type(edit) for edit in attack.objective.edits} == {
        parts.SkipGradient,
        parts.PayNoAttention,
        parts.MaxwellsDemon,
    }


@pytest.mark.data
def test_auto_transfers_better_than_mim_and_is_as_strong_on_a_robust_source(real):
    source, target, robust = (f"{real}/models/nets.py:cifar_{name}" for name in ("mixer", "cnn", "resnet2b"))
    data = eb.dataset(real / "cifar10", limit=200)
    mim, auto = eb.transfer(source, target, data, attacks=["mim", "auto"], eps="8/255").cells
    assert auto["fooling_rate"] > mim["fooling_rate"] + 0.08
    mim, auto = (eb.attack(robust, data, attack=name, eps="2/255", keep_images=False) for name in ("mim", "auto"))
    assert auto.robust_accuracy <= mim.robust_accuracy


def test_defences_do_what_their_libraries_do():
    name, images = f"{toys.__file__}:cnn", F.interpolate(toys.pictures(4, (3, 4, 4)), 32, mode="bilinear")
    images = (images * 255).round() / 255
    decoded = []
    for image in images:
        eb.data.decoding.to_picture(image).save(buffer := io.BytesIO(), "jpeg", quality=60)
        decoded.append(torch.from_numpy(np.array(Image.open(buffer))).permute(2, 0, 1) / 255)
    assert (eb.load(f"{name}+JPEG(quality=60)").defended(images) - torch.stack(decoded)).abs().max() < 3 / 255
    assert eb.load(f"{name}+bits(depth=2)").defended(images).unique().tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1])
    covered = eb.load(f"{name}+resize(smallest=0.5)").defended(torch.ones(300, 1, 32, 32)).mean((1, 2, 3))
    assert (covered.min(), covered.max()) == pytest.approx((0.25, 1), abs=0.03)


def test_defended_models_are_targets_and_sources():
    name = f"{toys.__file__}:cnn"
    targets = [name, f"{name}+jpeg", f"{name}+bits(depth=1)+resize", f"{name}+{toys.__file__}:mixer+bits"]
    result = eb.transfer([name, targets[1]], targets, toys.pictures(40), attacks="mim", eps=0.02)
    rates = [cell["fooling_rate"] for cell in result.cells]
    assert rates[0] > rates[1]
    assert rates[5] > rates[1]  # the gradient passes straight through JPEG
    assert len({eb.load(target).fingerprint() for target in targets}) == 4


def test_a_plus_in_a_path_makes_no_ensemble(tmp_path):
    (tmp_path / "c++").mkdir()
    (tmp_path / "c++" / "a+b.py").write_text("from toys import cnn")
    assert len(eb.load(f"{tmp_path}/c++/a+b.py:cnn+{tmp_path}/c++/a+b.py:cnn+jpeg").network.members) == 2


def test_logit_loss_raises_the_target_alone():
    logits, goal = torch.tensor([[1.0, 2, 5]]), eb.Goal(torch.tensor([2]))
    assert (parts.Logit()(logits, goal), parts.Logit()(logits, replace(goal, targets=torch.tensor([1])))) == (-5, 2)
