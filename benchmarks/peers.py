"""Each feature as its fastest peer does it, from a model, images and labels. Each imports only what it needs."""

import copy
import inspect
import tempfile
from functools import cache
from pathlib import Path

import torch
from common import DEVICE
from torch.nn import functional as F

import epsball as eb

EPS = 8 / 255


def mim(model, images, labels, steps=10):
    from torchattacks import MIFGSM

    return MIFGSM(model, steps=steps)(images, labels)


def fgsm(model, images, labels):
    from torchattacks import FGSM

    return FGSM(model)(images, labels)


def carlini(model, images, labels):
    """The peer stops when its loss stalls, so it is started again until it has made as many passes as ours."""
    from torchattacks import CW

    passes = []
    with model.register_forward_pre_hook(lambda *_: passes.append(1)):
        while len(passes) < 120:
            CW(model, steps=120 - len(passes))(images, labels)


def jsma(model, images, labels):
    from torchattacks import JSMA

    return JSMA(model, gamma=60 / images[0].numel())(images, labels)


def reachable_network(model):
    """A copy that torchattack's hooks can reach, and their name for it. They miss timm's ReLUs and fused attention."""
    import torchvision

    network = copy.deepcopy(model.network)
    if (architecture := model.name.partition(".")[0]).startswith("resnet"):
        network = torchvision.models.get_model(architecture).eval().to(DEVICE)
        network.load_state_dict(model.network.state_dict())
        return network, architecture
    for module in network.modules():
        module.fused_attn = False
    return network, "vit_base_patch16_224"


@cache
def from_torchattack(name, model, eps=EPS, **options):
    import torchattack

    kind, (network, architecture) = getattr(torchattack, name), reachable_network(model)
    if "hook_cfg" in inspect.signature(kind).parameters:
        options["hook_cfg"] = architecture
    normalise = None if model.mean is None else lambda batch: (batch - model.mean) / model.std
    return kind(network, normalise, torch.device(DEVICE), eps=eps, **options)


def transfer_attack(name, **options):
    return lambda model, images, labels: from_torchattack(name, model, **options)(images, labels)


def autoattack(only, eps):
    def run(model, images, labels):
        from pyautoattack import AutoAttack

        suite = AutoAttack(model, norm="Linf", eps=eps, seed=0, device=DEVICE)
        suite.attacks_to_run = [only] if only else suite.attacks_to_run
        return suite.run_standard_evaluation(images, labels)

    return run


@cache
def target():
    return eb.load("mobilenetv2_100.ra_in1k").to(DEVICE)


def our_transfer(model, images, labels):
    return eb.transfer(model, target(), images, labels, "mim")


def transfer(model, images, labels):
    adversarial = mim(model, images, labels)
    with torch.no_grad():
        return [target()(batch).argmax(1) for batch in (images, adversarial)]


def heads(model, images, labels):
    """No library does this, so the peer is plain PyTorch with the same views, updates and batch."""
    from torchvision.transforms import v2

    network, outputs, features, wanted = model.network, [], [], []
    hooks = [block.register_forward_hook(lambda *seen: outputs.append(seen[-1])) for block in network.blocks[:-1]]
    view = v2.Compose([v2.RandomResizedCrop(224, (0.25, 1)), v2.RandomHorizontalFlip()])
    with torch.no_grad():
        for _ in range(min(-(-1024 // len(images)), 16)):
            wanted.append(model(view(images)).softmax(1))
            features.append(torch.stack([network.norm(tokens)[:, 0] for tokens in outputs]))
            outputs.clear()
    for hook in hooks:
        hook.remove()
    features, wanted = torch.cat(features, 1), torch.cat(wanted)
    linears = torch.nn.ModuleList(torch.nn.Linear(features.shape[2], wanted.shape[1]) for _ in features).to(DEVICE)
    optimiser = torch.optim.Adam(linears.parameters(), 0.01)
    for rows in torch.randint(len(wanted), (100, 256)):
        optimiser.zero_grad()
        sum(
            F.cross_entropy(one(own[rows]), wanted[rows]) for one, own in zip(linears, features, strict=True)
        ).backward()
        optimiser.step()


def gradcam(model, images, labels):
    from pytorch_grad_cam import GradCAM

    with GradCAM(model, [model.network.stages[-1]]) as explain:
        return explain(images, None)


def our_training(model, images, labels):
    return eb.train(model, images, labels, "pgd", steps=3, epochs=1, validation=8, test_limit=8)


def training(model, images, labels, steps=3):
    from torchattacks import PGD

    model = copy.deepcopy(model).train()
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
    attack = PGD(model, EPS, 2.5 * EPS / steps, steps)
    for batch, wanted in zip(images.split(128), labels.split(128), strict=True):
        batch = torch.where(torch.rand(len(batch), 1, 1, 1, device=batch.device) < 0.5, batch.flip(3), batch)
        loss = F.cross_entropy(model(attack(batch, wanted)), wanted.to(DEVICE))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def our_generation(model, images, labels):
    with tempfile.TemporaryDirectory() as folder:
        return eb.generate(model, len(images), folder)


def generation(model, images, labels):
    from diffusers import DDPMPipeline

    pipeline = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32").to(DEVICE)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(len(images), num_inference_steps=100, output_type="np")


def images(folder, model, count):
    import timm
    from PIL import Image

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network), normalize=False)
    paths = sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in (".png", ".jpg", ".jpeg"))[:count]
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths]) / 255


def model(name):
    import timm

    return timm.create_model(name, pretrained=True)
