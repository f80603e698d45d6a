"""Ten steps of MIM through `eb.attack`, beside torchattacks at its defaults.

    python benchmarks/attack_speed.py DATA

Both get the same tensor in one call. epsball's time includes its set-up and its two fp32 passes, on the clean and the
adversarial images, which the peer does not make.
"""

import argparse
import warnings

import timm
import torch
import torchattacks
from common import DEVICE, print_hardware, print_header, print_row, timed

import epsball as eb

IMAGES = {"mixer_b16_224": 32, "resnet50.a1_in1k": 32, "deit_tiny_patch16_224.fb_in1k": 64}


def load(name):
    if "." in name:
        return eb.load(name).to(DEVICE)
    network = timm.create_model(name).eval()  # random weights cost the same as trained ones
    torch.nn.init.normal_(network.head.weight, std=0.02)
    return eb.load(network, mean=0.5, std=0.5).to(DEVICE)


def contenders(model, name):
    def ours(attack="mim", **options):
        return lambda *batch, steps: eb.attack(model, *batch, attack, steps=steps, step_size="2/255", **options).images

    def peer(*batch, steps):
        return torchattacks.MIFGSM(model, steps=steps)(*batch)

    yield "torchattacks", peer
    yield "torchattacks under bf16 autocast", torch.autocast(DEVICE, torch.bfloat16)(peer)
    yield "epsball, fp32", ours(precision="fp32")
    yield "epsball", ours()
    if name.startswith("mixer"):
        yield "epsball, mim+se+ma", ours("mim+se+ma")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", action="append", help="A timm name; without a weights tag, weights are random.")
    parser.add_argument("--images", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_hardware()
    print_header("Model", "Images", "Tool", "ms per image", "Speed-up", "Fooled")
    for name in options.model or IMAGES:
        model = load(name)
        data = eb.dataset(options.data, label_base=0, limit=options.images or IMAGES.get(name, 32))
        images = data.tensors(model)[0].to(DEVICE)
        with torch.no_grad():
            labels = model(images).argmax(1)
        baseline = None
        for tool, attack in contenders(model, name):
            attack(images[:4], labels[:4], steps=1)
            adversarial, seconds = timed(attack, images, labels, steps=10)
            baseline = baseline or seconds
            with torch.no_grad():
                fooled = int((model(adversarial).argmax(1) != labels).sum())
            print_row(
                name, len(images), tool, f"{1000 * seconds / len(images):.0f}", f"{baseline / seconds:.2f}x", fooled
            )


if __name__ == "__main__":
    main()
