"""`eb.distance` from labels alone beside Foolbox's HopSkipJump, on the images that a model gets right.

pip install --no-deps foolbox eagerpy
python benchmarks/labels.py DATA --model M --helper H --count 32
"""

import argparse
import sys
import warnings
from unittest import mock

import torch
from common import print_hardware, print_header, print_row, timed

import epsball as eb

sys.modules["git"] = mock.Mock()  # Foolbox imports it for its model zoo
import foolbox  # noqa: E402


class Counted(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.calls = model, 0

    def forward(self, images):
        self.calls += len(images)
        return self.model(images)


def hop_skip_jump(model, images, labels, queries):
    """It has no limit on queries, so it gets the fewest steps that use at least as many."""
    for steps in range(3, 100):
        torch.manual_seed(0)
        counted = Counted(model).eval()
        attack = foolbox.attacks.HopSkipJumpAttack(steps=steps)
        found, seconds = timed(attack.run, foolbox.PyTorchModel(counted, (0, 1), "cpu"), images, labels)
        if counted.calls >= queries * len(images):
            return found, counted.calls, seconds
    raise RuntimeError("It never used its queries.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--helper", required=True)
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--label-base", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    model = eb.load(options.model).eval().requires_grad_(False)
    images, labels = eb.dataset(options.data, label_base=options.label_base, limit=3 * options.count).tensors(model)
    chosen = (model(images).argmax(1) == labels).nonzero()[: options.count, 0]
    images, labels = images[chosen], labels[chosen]

    def row(name, adversarial, calls, reported, seconds):
        """Every example is scored again here."""
        distances = (
            (adversarial - images).flatten(1).norm(dim=1).where(model(adversarial).argmax(1) != labels, torch.inf)
        )
        print_row(name, f"{distances.median():.3f}", f"{calls / len(images):.1f}", reported, f"{seconds:.1f}")

    print_hardware()
    print(f"{model.name}: {len(images)} images\n")
    print_header("Attack", "Median L2", "Calls counted", "Calls reported", "Seconds")
    found, calls, seconds = hop_skip_jump(model, images, labels, 1000)
    row("HopSkipJump", found, calls, "", seconds)
    for name, helpers, queries in (("epsball", [], 1000), ("epsball with the helper", [options.helper], 100)):
        counted = Counted(model)
        service = eb.load(lambda batch, counted=counted: counted(batch).argmax(1), gradients_from=helpers)
        found, seconds = timed(eb.distance, service, images, labels, norm="l2", queries=queries)
        row(name, found.images, counted.calls, f"{found.queries.double().mean():.1f}", seconds)


if __name__ == "__main__":
    main()
