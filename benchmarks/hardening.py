"""`train` with no option but eps, on a fine-tuned ImageNet model and about a thousand unbalanced images.

python benchmarks/hardening.py CIFAR10 --model resnet18.a1_in1k --classes 0 3 8 7

From the first 8,000 test images it takes 600, 300, 150 and 75 of four classes, and from the rest 50 of each to test on.
They are enlarged to 64 x 64. The model is fine-tuned for four epochs with AdamW, and then hardened at 4/255.
"""

import argparse
import logging
import time

import timm
import torch
from common import print_hardware, print_header, print_row
from torch.nn import functional as F

import epsball as eb

COUNTS = (600, 300, 150, 75)
SIZE = 64


def take(images, labels, classes, counts):
    rows = torch.cat([(labels == label).nonzero()[:count, 0] for label, count in zip(classes, counts, strict=True)])
    enlarged = F.interpolate(255 * images[rows], SIZE, mode="bilinear").round() / 255
    return enlarged, torch.arange(len(classes)).repeat_interleave(torch.tensor(counts))


def fine_tuned(name, images, labels, rate, device):
    size = {"img_size": SIZE} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    network = timm.create_model(name, pretrained=True, num_classes=len(COUNTS), **size)
    model = eb.load(network, size=SIZE, mean=network.pretrained_cfg["mean"], std=network.pretrained_cfg["std"])
    optimiser = torch.optim.AdamW(model.to(device).train().parameters(), rate)
    for _ in range(4):
        for rows in torch.randperm(len(labels)).split(32):
            optimiser.zero_grad()
            F.cross_entropy(model(images[rows].to(device)), labels[rows].to(device)).backward()
            optimiser.step()
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--classes", type=int, nargs=len(COUNTS), default=[0, 3, 8, 7])
    parser.add_argument("--rate", type=float, default=1e-3, help="Of the fine-tuning.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("epsball").setLevel(logging.INFO)
    images, labels = eb.dataset(options.data, split="test").tensors()
    data = take(images[:8000], labels[:8000], options.classes, COUNTS)
    test = eb.dataset(*take(images[8000:], labels[8000:], options.classes, [50] * len(COUNTS)))
    torch.manual_seed(0)
    model = fine_tuned(options.model, *data, options.rate, options.device)

    started = time.perf_counter()
    result = eb.train(model, *data, eps="4/255", test=test, device=options.device, out=options.out)
    seconds = time.perf_counter() - started
    run = result.summary
    worst = min(one["clean_accuracy"] for one in run["classes"])
    shares = (run["before"]["clean_accuracy"], result.clean_accuracy, result.robust_accuracy, worst)
    print_hardware()
    print_header("Model", "Classes", "Clean before", "Clean", "Robust", "Worst class", "Seconds", "Of them training")
    times = (f"{seconds:.0f}", f"{run['training_seconds']:.0f}")
    print_row(options.model, options.classes, *(f"{share:.1%}" for share in shares), *times)


if __name__ == "__main__":
    main()
