"""Transfer attacks at a known cost, beside torchattack.

    python benchmarks/transfer.py DATA --source M --target M ... --attack peer:BSR --attack auto

"peer:NAME" is torchattack's attack at its defaults, and "peer:NAME:steps=40:alpha=2/255" sets its options. The mean is
over the targets, leaving out --unseen. Its interval, and that of its difference from the first row, resample images.
"""

import argparse
import warnings

import numpy as np
import torch
from common import DEVICE, print_hardware, print_header, print_row, timed
from peers import from_torchattack
from scipy.stats import bootstrap

import epsball as eb
from epsball.core.stats import wilson
from epsball.core.threats import parse_amount
from epsball.models.diagnostics import diagnose


def peer_attack(text, model, images, labels, eps):
    """The images, and the passes that each of them cost."""
    _, name, *settings = text.split(":")
    options = {key: parse_amount(value, key) for key, value in (one.split("=") for one in settings)}
    options = {key: int(value) if value.is_integer() else value for key, value in options.items()}
    attack, seen = from_torchattack(name, model, eps, **options), []
    attack.model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    # TGR and its heirs treat a whole batch like its first image. The others get batches that fit the cache.
    size = (
        1
        if name in ("TGR", "ATT", "VDC")
        else max(2**20 // images[0].numel() // {"BSR": 4, "Admix": 3}.get(name, 1), 1)
    )
    made = [attack(*batch).detach() for batch in zip(images.split(size), labels.split(size), strict=True)]
    return torch.cat(made), sum(seen) / len(images)


def our_attack(text, model, images, labels, eps, heads):
    result = eb.attack(model, images, labels, text, eps=eps, heads=heads)
    return result.images, float(result.queries.double().mean())


def with_interval(statistic, count):
    low, high = bootstrap(
        [np.arange(count)], statistic, n_resamples=2000, method="percentile", rng=0
    ).confidence_interval
    return f"{100 * statistic(np.arange(count)):.1f} ({100 * low:.1f} to {100 * high:.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--source", required=True)
    parser.add_argument("--target", action="append", required=True)
    parser.add_argument("--unseen", help="A target that is reported apart.")
    parser.add_argument("--attack", action="append", required=True)
    parser.add_argument("--heads")
    parser.add_argument("--eps", default="16/255")
    parser.add_argument("--label-base", type=int, default=1)
    parser.add_argument("--skip", type=int, default=150)
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, eps = eb.load(options.source).to(DEVICE), parse_amount(options.eps, "eps")
    data = eb.dataset(options.data, label_base=options.label_base, skip=options.skip, limit=options.limit)
    images, labels = (tensor.to(DEVICE) for tensor in data.tensors(model))
    judges = [diagnose(eb.load(name), images) for name in [*options.target, *filter(None, [options.unseen])]]

    def right(batch):
        return np.stack([(judge.predict(batch) == labels).cpu().numpy() for judge in judges])

    def mean(fooled, rows):
        return (fooled[: len(options.target), rows].sum(1) / counted[: len(options.target), rows].sum(1).clip(1)).mean()

    counted, first = right(images), None
    print_hardware()
    print(f"From {model.name} at {options.eps}, {len(images)} images; right when clean: {counted.sum(1).tolist()}\n")
    print_header(
        "Attack", "Passes", "Seconds per image", "Mean", "Against the first", *(one.model.name for one in judges)
    )
    for text in options.attack:
        attack, more = (peer_attack, ()) if text.startswith("peer:") else (our_attack, (options.heads,))
        (made, passes), seconds = timed(attack, text, model, images, labels, eps, *more)
        assert (made - images).abs().max() <= eps + 1e-6
        fooled = counted & ~right((made * 255).round() / 255)
        first = fooled if first is None else first
        rates = [f"{100 * hits / count:.1f}" for hits, count in zip(fooled.sum(1), counted.sum(1), strict=True)]
        if options.unseen:
            rates[-1] += " ({:.1f} to {:.1f})".format(*(100 * np.array(wilson(fooled[-1].sum(), counted[-1].sum()))))
        level = with_interval(lambda rows, own=fooled: mean(own, rows), len(images))
        gain = with_interval(lambda rows, own=fooled, other=first: mean(own, rows) - mean(other, rows), len(images))
        print_row(f"`{text}`", f"{passes:.0f}", f"{seconds / len(images):.3f}", level, gain, *rates)


if __name__ == "__main__":
    main()
