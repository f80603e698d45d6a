"""`eb.distance` beside adv-lib's attacks at 1,000 steps, on the images that a model gets right.

pip install --no-deps adv-lib
python benchmarks/distance.py DATA --model M --count 48
"""

import argparse
import math
import sys
import warnings
from functools import partial
from unittest import mock

import torch
from common import DEVICE, print_hardware, print_header, print_row, timed

import epsball as eb
from epsball.core.threats import THREATS

sys.modules["visdom"] = mock.Mock()  # adv-lib imports it for plots
from adv_lib import attacks  # noqa: E402

STEPS = 1000
PEERS = {
    "linf": {
        "fmn": partial(attacks.fmn, norm=math.inf, steps=STEPS, α_init=10),
        "pdpgd": partial(attacks.pdpgd, norm=math.inf, num_steps=STEPS),
    },
    "l2": {
        "ddn": partial(attacks.ddn, steps=STEPS, levels=None),
        "fmn": partial(attacks.fmn, norm=2, steps=STEPS),
        "pdpgd": partial(attacks.pdpgd, norm=2, num_steps=STEPS),
    },
    "l1": {
        "pdpgd": partial(attacks.pdpgd, norm=1, num_steps=STEPS),
        "fmn": partial(attacks.fmn, norm=1, steps=STEPS),
    },
    "l0": {
        "sigma-zero": partial(attacks.sigma_zero, num_steps=STEPS),
        "fmn": partial(attacks.fmn, norm=0, steps=STEPS),
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--count", type=int, default=48)
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--label-base", type=int)
    parser.add_argument("--norms", default="linf,l2,l1,l0")
    parser.add_argument("--peers", type=int, default=3, help="How many of each norm's to run, in their order here.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    model = eb.load(options.model).to(DEVICE).requires_grad_(False)
    data = eb.dataset(options.data, label_base=options.label_base, skip=options.skip, limit=3 * options.count)
    images, labels = (tensor.to(DEVICE) for tensor in data.tensors(model))
    chosen = (model(images).argmax(1) == labels).nonzero()[: options.count, 0]
    images, labels = images[chosen], labels[chosen]

    def row(norm, name, adversarial, seconds):
        """Every example is scored again here. One that fails has no distance, and is left out of the mean."""
        fooled = model(adversarial).argmax(1) != labels
        distances = THREATS[norm](1).distance(adversarial, images)[fooled]
        print_row(norm, name, f"{distances.mean():.5g}", int((~fooled).sum()), f"{seconds:.1f}")

    print_hardware()
    print(f"{model.name}: {len(images)} images\n")
    print_header("Norm", "Attack", "Mean distance", "Failed", "Seconds")
    with torch.no_grad():
        eb.distance(model, images[:1], labels[:1], attack="deepfool(classes=1)")  # so that imports are not timed
    for norm in options.norms.split(","):
        for name, peer in list(PEERS[norm].items())[: options.peers]:
            row(norm, f"adv-lib's {name}", *timed(peer, model, images, labels))
        found, seconds = timed(eb.distance, model, images, labels, norm=norm)
        row(norm, "epsball", found.images, seconds)


if __name__ == "__main__":
    main()
