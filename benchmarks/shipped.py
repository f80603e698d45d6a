"""`eb.evaluate` on a model's shipped forms beside the plain module, on the same images.

python benchmarks/shipped.py DATA --model M --eps 2/255 --limit 1000
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from common import print_hardware, print_header, print_row, timed
from torchvision.transforms import Normalize

import epsball as eb

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import shipping


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--eps", required=True)
    parser.add_argument("--limit", type=int, required=True)
    parser.add_argument("--label-base", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    model = eb.load(options.model)
    network = model.network.eval()
    same = {"mean": 0 if model.mean is None else model.mean, "std": 1 if model.std is None else model.std}
    images, labels = eb.dataset(options.data, label_base=options.label_base, limit=options.limit).tensors(model)
    others = eb.dataset(options.data, label_base=options.label_base, skip=options.limit, limit=32).tensors(model)[0]
    calibration = Normalize(same["mean"], same["std"])(others)

    def evaluate(shipped, **more):
        return eb.evaluate(eb.load(shipped, **same, **more), images, labels, eps=options.eps)

    def standing(shipped, examples):
        loaded = eb.load(shipped, **same)
        with torch.no_grad():
            is_right = [
                torch.cat([loaded(part).argmax(1) for part in one.split(32)]) == labels for one in (images, examples)
            ]
        return int((is_right[0] & is_right[1]).sum())

    print_hardware()
    print(f"{model.name}, eps {options.eps}, {len(images)} images. The times include loading.\n")
    print_header("Form", "Robust", "Left by the float model's examples", "Seconds", "Of the module's time", "Doubts")
    with tempfile.TemporaryDirectory() as name:
        folder, example = Path(name), calibration[:1]
        forms = {
            "module": (network, {}),
            "ONNX": (shipping.onnx(network, example, folder / "model.onnx"), {}),
            ".pt2": (shipping.exported(network, example, folder / "model.pt2"), {}),
            "frozen TorchScript": (shipping.frozen(network, example, folder / "model.pt"), {}),
            "torch int8, with the helper": (shipping.torch_int8(network, calibration), {"gradients_from": model}),
            "onnxruntime int8, alone": (shipping.onnx_int8(network, calibration, folder / "int8.onnx"), {}),
        }
        plain = None
        for form, (shipped, more) in forms.items():
            report, seconds = timed(evaluate, shipped, **more)
            plain = plain or (report.images, seconds)
            counts = int(report.robust.sum()), standing(shipped, plain[0])
            print_row(form, *counts, f"{seconds:.1f}", f"{seconds / plain[1]:.2f}", len(report.summary["doubts"]))


if __name__ == "__main__":
    main()
