"""Robust accuracy for about the same training time, by recipe.

python benchmarks/recipes.py DATA --model M

It is measured on the last 1,000 training images, which are kept out of training, so the test set has no say.
"""

import argparse
import warnings

import torch
from common import print_hardware, print_header, print_row

import epsball as eb

RECIPES = {"n-fgsm+gce": 2, "n-fgsm": 2, "fast-fgsm": 2, "pgd(steps=4)": 1, "trades(steps=2)": 1, "mart(steps=2)": 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--length", type=int, default=1, help="Multiplies every recipe's epochs.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    images, labels = eb.dataset(options.data, split="train").tensors()
    test = eb.dataset(images[-1000:], labels[-1000:])
    print_hardware()
    print_header("Recipe", "Epochs", "Seconds", "Clean", "Robust")
    for recipe, epochs in RECIPES.items():
        torch.manual_seed(0)
        model, epochs = eb.load(options.model), epochs * options.length
        result = eb.train(model, images[:-1000], labels[:-1000], recipe, epochs=epochs, test=test)
        seconds = f"{result.summary['training_seconds']:.0f}"
        print_row(f"`{recipe}`", epochs, seconds, f"{result.clean_accuracy:.1%}", f"{result.robust_accuracy:.1%}")


if __name__ == "__main__":
    main()
