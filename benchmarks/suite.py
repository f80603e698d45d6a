"""Every feature through Python and the command line, on a small and a large input, beside its fastest peer.

    python benchmarks/suite.py IMAGENET CIFAR10 --cnn M

Python times are of one call on tensors, after a warm-up. Command times are of a fresh process: ours is the `epsball`
command, which also writes its folder, and the peer's only imports, loads and does the work. "Of peak" is the model's
arithmetic per second of the Python call, as a share of a large matrix product's in the same precision.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import peers
import torch
from common import DEVICE, print_hardware, print_header, print_row, timed
from torch.utils.flop_counter import FlopCounterMode

import epsball as eb
from epsball.models.fast import onednn
from epsball.runtime.devices import pick_dtype

RESNET, DEIT, MOBILENET = "resnet18.a1_in1k", "deit_small_patch16_224.fb_in1k", "mobilenetv2_100.ra_in1k"
CONVNEXT, SWIN = "convnext_tiny.fb_in1k", "swin_tiny_patch4_window7_224.ms_in1k"
CNN = "the CNN"


@dataclass
class Case:
    feature: str
    model: str
    sizes: tuple[int, int]
    ours: Callable
    peer: Callable | None
    command: str | None
    """What follows `epsball`, less the data, model, limit and output."""


def attack(text, model, sizes, peer, **options):
    flags = "".join(f" --{key} {value}" for key, value in options.items())
    return Case(
        text, model, sizes, lambda *given: eb.attack(*given, text, **options), peer, f"attack --attack {text}{flags}"
    )


CASES = [
    *(attack("mim", model, (1, 8), peers.mim) for model in (CONVNEXT, SWIN, MOBILENET, DEIT, "resnet50.a1_in1k")),
    attack("fgsm", RESNET, (1, 64), peers.fgsm),
    attack("vmi", CNN, (1, 64), peers.transfer_attack("VMIFGSM")),
    attack("admix", CNN, (2, 32), peers.transfer_attack("Admix", num_classes=10)),
    attack("bsr", CNN, (1, 32), peers.transfer_attack("BSR")),
    attack("bpa", RESNET, (1, 8), peers.transfer_attack("BPA")),
    attack("tgr", DEIT, (1, 4), peers.transfer_attack("TGR")),
    attack("apgd", CNN, (4, 128), peers.autoattack("apgd-ce", 1 / 255), eps="1/255"),
    attack("fab", CNN, (4, 16), peers.autoattack("fab-t", 1 / 255), eps="1/255"),
    attack("square", CNN, (4, 16), peers.autoattack("square", 2 / 255), eps="2/255"),
    attack("cw", CNN, (1, 32), peers.carlini, norm="l2", eps=1, steps=120),
    attack("jsma", CNN, (1, 4), peers.jsma, norm="l0", eps=60),
    attack("nes", CNN, (1, 16), None),
    attack("uap", CNN, (4, 128), None),
    Case(
        "evaluate",
        CNN,
        (4, 24),
        lambda *given: eb.evaluate(*given, eps="1/255"),
        peers.autoattack(None, 1 / 255),
        "evaluate --eps 1/255",
    ),
    Case(
        "transfer", RESNET, (1, 16), peers.our_transfer, peers.transfer, f"transfer --attack mim --target {MOBILENET}"
    ),
    Case("fit heads", DEIT, (4, 16), eb.fit_heads, peers.heads, "fit-heads"),
    Case("Grad-CAM", CONVNEXT, (1, 32), eb.gradcam, peers.gradcam, None),
    Case(
        "train, one epoch of PGD-3",
        CNN,
        (512, 4096),
        peers.our_training,
        peers.training,
        "train --recipe pgd --steps 3 --epochs 1 --validation 8 --test-limit 8",
    ),
    Case("generate", CNN, (1, 4), peers.our_generation, peers.generation, "generate"),
]


def matrix_rate(dtype):
    side = 2048 if DEVICE == "cpu" else 8192
    weight = torch.randn(side, side, device=DEVICE).to(dtype)
    product = onednn.Linear(weight, None) if onednn.available(weight.device, dtype) else weight.matmul
    return 2 * side**3 / min(timed(product, weight)[1] for _ in range(4))


def share_of_peak(result, model, images, seconds, rates):
    """For attacks, whose rows count their passes."""
    if (
        "gradients" not in getattr(result, "rows", ())
        or result.summary["kind"] != "attack"
        or result.rows.queries.sum() == 0
    ):
        return ""
    with FlopCounterMode(display=False) as counter:
        model(images[:1])
    passes = (result.rows.queries + result.rows.gradients).sum()
    return f"{passes * counter.get_total_flops() / seconds / rates[result.summary['precision']]:.0%}"


def command_seconds(*arguments):
    return timed(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)[1]


def our_command(case, name, data, count, out):
    command, *flags = case.command.split()
    if command == "generate":
        return ["-m", "epsball", command, "--labeller", name, "--count", count, "--out", out]
    given = [data, "--source" if command == "transfer" else "--model", name, "--limit", count, "--out", out]
    return ["-m", "epsball", command, *given, *flags]


def compared(ours, theirs):
    return [f"{ours:.2f}", *(("", "") if theirs is None else (f"{theirs:.2f}", f"{theirs / ours:.1f}x"))]


def inputs(case, options, count):
    name, data = (options.cnn, options.cifar10) if case.model == CNN else (case.model, options.imagenet)
    model = eb.load(name).to(DEVICE)
    images = eb.dataset(data, label_base=0, limit=count).tensors(model)[0].to(DEVICE)
    with torch.no_grad():
        return name, data, model, images, model(images).argmax(1)


def run_case(index, case, size, options, rates):
    count = case.sizes[size == "large"]
    name, data, model, images, labels = inputs(case, options, count)
    # Both tools' libraries prepare their kernels for a shape once in a process.
    peers.mim(model, images[:8], labels[:8], steps=1)
    eb.attack(model, images[:8], labels[:8], "fgsm")
    result, ours = timed(case.ours, model, images, labels)
    python = compared(ours, case.peer and timed(case.peer, model, images, labels)[1])
    commands = ["", "", ""]
    if case.command and size in options.commands:
        with tempfile.TemporaryDirectory() as folder:
            seconds = command_seconds(*our_command(case, name, data, count, Path(folder, "out")))
        alone = (__file__, options.imagenet, options.cifar10, "--cnn", options.cnn, "--peer", index, count)
        commands = compared(seconds, case.peer and command_seconds(*alone))
    print_row(case.feature, case.model, count, *python, share_of_peak(result, model, images, ours, rates), *commands)


def files(options):
    """Loading and reporting, which have no model's passes in them."""
    model, blank = eb.load(RESNET), ["", "", "", ""]
    for count in (8, 300):
        ours = timed(lambda limit: eb.dataset(options.imagenet, label_base=0, limit=limit).tensors(model), count)[1]
        print_row(
            "load images",
            RESNET,
            count,
            *compared(ours, timed(peers.images, options.imagenet, model, count)[1]),
            *blank,
        )
    print_row(
        "load a model", CONVNEXT, "", *compared(timed(eb.load, CONVNEXT)[1], timed(peers.model, CONVNEXT)[1]), *blank
    )
    from epsball.results.report import write_report

    for count in (8, 1000):
        with tempfile.TemporaryDirectory() as folder:
            eb.transfer(
                options.cnn,
                options.cnn,
                eb.dataset(options.cifar10, limit=count),
                attacks=["fgsm", "bim(steps=2)"],
                out=folder,
            )
            seconds = timed(write_report, Path(folder))[1], command_seconds("-m", "epsball", "report", folder)
        print_row("report", CNN, count, *compared(seconds[0], None), "", *compared(seconds[1], None))
    print_row("--help", "", "", "", "", "", "", *compared(command_seconds("-m", "epsball", "--help"), None))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagenet")
    parser.add_argument("cifar10")
    parser.add_argument("--cnn", required=True, help="A trained CIFAR-10 model.")
    parser.add_argument("--only", default="", help="A pattern for the feature and model, or 'files'.")
    parser.add_argument("--sizes", default="small,large")
    parser.add_argument("--commands", default="small,large", help="The sizes at which to time the command line too.")
    parser.add_argument("--peer", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.peer:
        case = CASES[options.peer[0]]
        case.peer(*inputs(case, options, options.peer[1])[2:])
        return
    print_hardware()
    dtypes = {torch.float32, pick_dtype("auto", torch.device(DEVICE))}
    rates = {str(dtype).removeprefix("torch."): matrix_rate(dtype) for dtype in dtypes}
    print("Matrix rate: " + ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {name}" for name, rate in rates.items()) + "\n")
    print_header("Feature", "Model", "Images", "Python, s", "Peer", "Ratio", "Of peak", "Command, s", "Peer", "Ratio")
    for index, case in enumerate(CASES):
        for size in options.sizes.split(",") if re.search(options.only, f"{case.feature} {case.model}") else ():
            run_case(index, case, size, options, rates)
    if re.search(options.only, "files"):
        files(options)


if __name__ == "__main__":
    main()
