"""PGD training of a CIFAR ResNet-18 through `eb.train`, beside a plain PyTorch loop with torchattacks.

python benchmarks/training.py DATA

Both use SGD with momentum, batches of 128, flips, and the same attack. Only the training epochs are timed.
"""

import argparse
import warnings

import peers
from common import DEVICE, print_hardware, print_header, print_row, timed

import epsball as eb

BATCH = 128


def plain_loop(images, labels, steps):
    peers.training(eb.load("cifar-resnet18").to(DEVICE), images, labels, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--batches", type=int, default=6)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    count = options.batches * BATCH
    images, labels = eb.dataset(options.data, split="train", limit=count + 2).tensors()
    print_hardware()
    print_header("Loop", "Images", "Images per second", "Speed-up")
    plain_loop(images[:16], labels[:16], 1)
    _, baseline = timed(plain_loop, images[:count], labels[:count], options.steps)
    print_row("PyTorch with torchattacks", count, f"{count / baseline:.1f}", "1.00x")
    settings = {"steps": options.steps, "epochs": 1, "optimiser": "sgd", "averaging": 0, "validation": 2}
    seconds = eb.train("cifar-resnet18", images, labels, "pgd", **settings).summary["training_seconds"]
    print_row("epsball", count, f"{count / seconds:.1f}", f"{baseline / seconds:.2f}x")


if __name__ == "__main__":
    main()
