"""`eb.evaluate` beside pyautoattack's standard suite, on the same images.

python benchmarks/evaluation.py DATA --model M --eps 8/255 --limit 1000
"""

import argparse
import warnings

import torch
from common import DEVICE, print_hardware, print_header, print_row, timed
from pyautoattack import AutoAttack

import epsball as eb
from epsball.core.threats import parse_amount


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--eps", required=True)
    parser.add_argument("--norm", default="Linf", choices=["Linf", "L2"])
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--only", type=int, nargs="+", help="The positions of the images to keep.")
    parser.add_argument("--label-base", type=int)
    parser.add_argument("--suites", default="fast,autoattack", help="Ours, in order; repeat one to try another seed.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    model, eps = eb.load(options.model).to(DEVICE), parse_amount(options.eps, "eps")
    data = eb.dataset(options.data, label_base=options.label_base, skip=options.skip, limit=options.limit)
    images, labels = (tensor[options.only or slice(None)].to(DEVICE) for tensor in data.tensors(model))

    def right(batch):
        with torch.no_grad():
            return torch.cat([model(part).argmax(1) for part in batch.split(64)]) == labels

    print_hardware()
    print(f"{model.name}, {options.norm} {options.eps}: {int(right(images).sum())} of {len(images)} right when clean\n")
    print_header("Suite", "Robust", "Missed", "Extra", "Seconds", "Speed-up")
    peer = AutoAttack(model, norm=options.norm, eps=eps, seed=0, device=DEVICE)
    (adversarial, _), baseline = timed(peer.run_standard_evaluation, images, labels)
    standard = right(adversarial)
    print_row("pyautoattack", int(standard.sum()), "", "", f"{baseline:.1f}", "1.0x")
    suites = options.suites.split(",")
    for index, suite in enumerate(suites):
        seed = suites[:index].count(suite)
        report, seconds = timed(eb.evaluate, model, images, labels, eps=eps, norm=options.norm, suite=suite, seed=seed)
        robust = right(report.images)  # scored again here, as the peer is
        counts = (int(mask.sum()) for mask in (robust, robust & ~standard, standard & ~robust))
        print_row(f"{suite}, seed {seed}", *counts, f"{seconds:.1f}", f"{baseline / seconds:.1f}x")


if __name__ == "__main__":
    main()
