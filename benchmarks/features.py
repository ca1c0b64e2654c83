"""Write the DINOv2-small features of 50 CIFAR-100 classes, for benchmarks/svm.py.

python benchmarks/features.py OUTPUT.npz [--root DATA_ROOT]
"""

import argparse

import numpy as np
import torch
from transformers import AutoModel

from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset

MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


@torch.inference_mode()
def compute_features(model, images):
    """Return the L2-normalized features of uint8 `images`, resized to 112 pixels."""
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    pixels = torch.nn.functional.interpolate(pixels, 112, mode="bicubic")
    return torch.nn.functional.normalize(model((pixels - MEAN) / STD).pooler_output).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path")
    parser.add_argument("--root", help="The value of data.root.")
    args = parser.parse_args()

    dataset = load_dataset(DataConfig("cifar100", args.root))
    class_indices = np.random.RandomState(1993).permutation(100)[:50]
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    arrays: dict[str, np.ndarray] = {}
    for name, split in ("train", dataset.train), ("test", dataset.test):
        images, labels = split.take(np.isin(split.labels, class_indices))
        batches = [compute_features(model, images[i : i + 64]) for i in range(0, len(images), 64)]
        arrays |= {f"{name}_x": np.concatenate(batches), f"{name}_y": labels}
    np.savez(args.output_path, **arrays)


if __name__ == "__main__":
    main()
