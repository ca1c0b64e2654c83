"""Compare the pretrained backbones with their publishers' PyTorch models: features and speed.

python benchmarks/backbones.py [NAME[@IMAGE_SIZE] ...] [--batch 16]
python benchmarks/backbones.py --check [NAME ...] [--record tests/publishers.tar.xz]

`--check` compares only the features, and fails above 1e-4. Without names, it uses tiny random
checkpoints of every family, which `--record` saves with PyTorch's features for the tests.
"""

import argparse
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import print_header, print_row, run_isolated
from PIL import Image
from sklearn.datasets import load_sample_images

BACKBONE_NAMES = [
    "facebook/dinov2-small",
    "facebook/dinov2-small@112",
    "facebook/dinov2-base",
    "google/vit-base-patch16-224",
    "google/siglip-base-patch16-224",
    "laion/CLIP-ViT-B-32-laion2B-s34B-b79K",
    "timm/convnext_tiny.fb_in22k",
    "timm/resnet18.a1_in1k",
    "timm/resnet34.a1_in1k",
    "timm/resnet50.a1_in1k",
]
TOLERANCE = 1e-4


def load_photos():
    """Return two landscape photos and one portrait photo."""
    china, flower = map(Image.fromarray, load_sample_images().images)
    return [china, flower, china.rotate(90, expand=True).crop((0, 0, 301, 555))]


def measure_throughput(function, batch):
    """Return the images per second of `function(batch)`, after one warm-up call."""
    function(batch)
    start, image_count = time.perf_counter(), 0
    while time.perf_counter() - start < 3:
        function(batch)
        image_count += len(batch)
    return image_count / (time.perf_counter() - start)


def open_svcil_backbone(name, image_size=None, precision="float32"):
    """Return svcil-jax's backbone `name`."""
    from svcil_jax.nets.config import BackboneConfig
    from svcil_jax.pretrained.backbone import PretrainedBackbone
    from svcil_jax.pretrained.files import BackboneFiles

    config = BackboneConfig(name, image_size, precision=precision)
    return PretrainedBackbone(BackboneFiles.find(name, None), config)


def compare_features(name, photos):
    """Return PyTorch's features of `photos`, and the largest differences from svcil-jax's.

    The differences are of the features, of the features of equal pixels, and of the pixels.
    """
    import torch
    from torch_frozen import load_backbone
    from torch_peer import DEVICE

    backbone = open_svcil_backbone(name)
    pixels = np.stack([backbone.resize_spec.resize_image(photo) for photo in photos])
    actual, mean, std = backbone.compute_features(pixels), backbone.family.mean, backbone.family.std
    preprocess, model = load_backbone(str(backbone.files.directory))  # the same revision
    standardized = torch.tensor((pixels / 255 - mean) / std).float().permute(0, 3, 1, 2)
    with torch.inference_mode():
        inputs = preprocess(photos), standardized
        expected = [model(x.to(DEVICE)).cpu().numpy() for x in inputs]
    gray_levels = abs((inputs[0] - standardized).permute(0, 2, 3, 1).numpy() * std).max() * 255
    return expected[1], [*(abs(actual - features).max() for features in expected), gray_levels]


def check_features(names, record_path):
    """Print the differences of each backbone, and return whether all are within their tolerance."""
    from random_backbones import write_random_backbones

    photos, is_passing = load_photos(), True
    print_header("Backbone", "Features", "Features of equal pixels", "Pixels, in levels of 255")
    with tempfile.TemporaryDirectory() as directory:
        if not names:
            names = [*map(str, write_random_backbones(Path(directory)))]
            photos = [photo.reduce(10) for photo in photos[1:]]
            for index, photo in enumerate(photos):
                photo.save(Path(directory, f"photo{index}.png"))
        for name in names:
            expected, differences = compare_features(name, photos)
            print_row(name.removeprefix(f"{directory}/"), *(f"{d:.0e}" for d in differences))
            # DINOv3's processor does not round resized pixels to 8 bits, as each pass here does.
            is_passing &= differences[1] < TOLERANCE and differences[2] < 1.1
            if record_path:
                np.save(Path(name, "features.npy"), expected)
        if record_path and is_passing:
            with tarfile.open(record_path, "w:xz") as archive:
                archive.add(directory, ".")
    return is_passing


def measure_svcil(name, image_size, batch_size, precision):
    """Return svcil-jax's features of the photos, and its throughput."""
    backbone = open_svcil_backbone(name, image_size, precision)
    # This is the publisher's preprocessing. Only a model applies `backbone.resize` to it.
    pixels = np.stack([backbone.resize_spec.resize_image(photo) for photo in load_photos()])
    batch = np.resize(pixels, (batch_size, *pixels.shape[1:]))
    return backbone.compute_features(pixels), measure_throughput(backbone.compute_features, batch)


def measure_pytorch(name, image_size, batch_size, precision):
    """Return PyTorch's features of the photos, and its higher throughput of two batch sizes."""
    import torch
    from torch_frozen import load_backbone
    from torch_peer import DEVICE

    preprocess, model = load_backbone(name, image_size)
    pixels = preprocess(load_photos()).to(DEVICE)

    def compute_features(batch):
        return model(batch).float().cpu().numpy()

    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16, precision == "bfloat16"):
        batches = [pixels[torch.arange(n) % len(pixels)] for n in (batch_size // 4, batch_size)]
        features = compute_features(pixels)
        return features, max(measure_throughput(compute_features, batch) for batch in batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--record", type=Path)
    parser.add_argument("--batch", type=int, default=16, help="At least 512 on an accelerator.")
    args = parser.parse_args()
    if args.record and (args.names or not args.check):
        parser.error("--record needs --check, and takes no names")
    if args.check:
        raise SystemExit(0 if check_features(args.names, args.record) else 1)
    print_header(
        *["Backbone", "Largest difference", "PyTorch, images/s", "svcil-jax", "Speedup"],
        *["PyTorch, bfloat16", "svcil-jax, bfloat16", "Cosine similarity, bfloat16"],
    )
    for case in args.names or BACKBONE_NAMES:
        name, _, size = case.partition("@")
        arguments = (name, int(size), 4 * args.batch) if size else (name, None, args.batch)
        results = [
            run_isolated(measure, *arguments, precision)
            for precision in ("float32", "bfloat16")
            for measure in (measure_pytorch, measure_svcil)
        ]
        (expected, actual, _, actual_bfloat16), throughputs = zip(*results, strict=True)
        # Below the publisher's image size, the position embeddings differ intentionally.
        difference = "" if size else f"{abs(actual - expected).max():.0e}"
        cells = [f"{throughput:,.1f}" for throughput in throughputs]
        speedup = f"{throughputs[1] / throughputs[0]:.2f}×"
        cosine = (actual_bfloat16 * actual).sum(1).min()
        print_row(case, difference, *cells[:2], speedup, *cells[2:], f"{cosine:.4f}")


if __name__ == "__main__":
    main()
