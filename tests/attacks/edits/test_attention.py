"""Edits for transformers."""

import pytest
import torchattack
import torchvision
import toys
from attack_helpers import assert_close, autograd_gradient, differing, fast_model_of, gradient, ours, peer
from timm.models.vision_transformer import VisionTransformer

from epsball import parts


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
    fast_model = fast_model_of(model, images)
    at = toys.a_pass(images, labels)
    outputs, branch = [], model[1].blocks[0].attn
    for _ in range(2):
        with (
            parts.ForwardRefinement().applied(fast_model, at),
            branch.register_forward_hook(lambda *seen: outputs.append(seen[-1])),
        ):
            fast_model(images)
    assert_close(outputs[1], 1.3 * outputs[0])


@pytest.mark.parametrize(
    "build",
    [toys.swin, lambda: toys.randomised(torchvision.models.VisionTransformer(16, 4, 3, 2, 24, 48, num_classes=10))],
)
def test_attention_edits_reach_other_transformers(build):
    model = build()
    images, labels = toys.problem(model, 4)
    assert_close(gradient("bim", model, images, labels), autograd_gradient(model, images, labels))
    assert len({gradient(name, model, images, labels).sum().item() for name in ("bim", "bim+pna", "tgr", "fpr")}) == 4
