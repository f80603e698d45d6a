"""`eb.generate` beside diffusers' stock pipeline at 100 steps: speed, and distance from real images.

python benchmarks/generation.py DATA --labeller M --out DIR

The distance is the Kernel Inception Distance (Binkowski et al., 2018) with the pooled features of an ImageNet ResNet-18
in place of Inception's. It is unbiased at any sample size, and its error is a jackknife over the sample.
"""

import argparse
import warnings
from pathlib import Path

import diffusers
import torch
from common import DEVICE, print_hardware, print_header, print_row, timed
from torchvision.utils import save_image

import epsball as eb

REAL = 2000


def features_of(model, images):
    with torch.no_grad():
        return torch.cat([model(batch.to(DEVICE)) for batch in images.split(64)]).double().cpu()


def kernel_distance(sample, real):
    def kernel(first, second):
        return (first @ second.T / first.shape[1] + 1) ** 3

    count = len(sample)
    within, across = kernel(sample, sample).fill_diagonal_(0).sum(1), kernel(sample, real).mean(1)
    constant = kernel(real, real).fill_diagonal_(0).sum() / (len(real) * (len(real) - 1))
    left_out = (within.sum() - 2 * within) / ((count - 1) * (count - 2)) - 2 * (across.sum() - across) / (count - 1)
    estimate = within.sum() / (count * (count - 1)) - 2 * across.mean() + constant
    return f"{1000 * estimate:.1f} ± {1000 * left_out.std(correction=0) * (count - 1) ** 0.5:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--labeller", required=True)
    parser.add_argument("--out", required=True, type=Path, help="A new folder for the images.")
    parser.add_argument("--stock", type=int, default=64, help="How many images the stock pipeline makes.")
    parser.add_argument("--count", type=int, default=1000, help="How many images epsball makes.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.out.mkdir(parents=True)
    extractor = eb.load("resnet18.a1_in1k", size=128).to(DEVICE)
    extractor.network.reset_classifier(0)
    real = features_of(extractor, eb.dataset(options.data, split="train", limit=REAL).tensors()[0])
    centre, spread = real.mean(0), real.std()

    def distance(images):
        return kernel_distance((features_of(extractor, images) - centre) / spread, (real - centre) / spread)

    print_hardware()
    print_header("Source", "Images", "Seconds per image", "Speed-up", "Distance x 1000")
    print_row(
        "Real test images", options.count, "", "", distance(eb.dataset(options.data, limit=options.count).tensors()[0])
    )
    pipeline = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32").to(DEVICE)
    pipeline.set_progress_bar_config(disable=True)
    torch.manual_seed(0)
    batches = [timed(pipeline, 16, num_inference_steps=100, output_type="np") for _ in range(options.stock // 16)]
    stock = torch.cat([torch.from_numpy(output.images) for output, _ in batches]).permute(0, 3, 1, 2)
    baseline = sum(seconds for _, seconds in batches) / len(stock)
    save_image(stock, options.out / "stock.png")
    print_row("Stock DDPM, 100 steps", len(stock), f"{baseline:.2f}", "1.0x", distance((stock * 255).round() / 255))
    _, seconds = timed(eb.generate, options.labeller, options.count, options.out / "epsball")
    each, images = seconds / options.count, eb.dataset(options.out / "epsball").tensors()[0]
    print_row("epsball", options.count, f"{each:.3f}", f"{baseline / each:.1f}x", distance(images))


if __name__ == "__main__":
    main()
