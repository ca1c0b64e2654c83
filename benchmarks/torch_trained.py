"""The reference classifier with a trainable backbone, as a plain PyTorch loop.

python benchmarks/torch_trained.py learn|predict|forget|icarl ARGUMENT ...
"""

import copy
import math
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from torch_peer import Network, autocast


def read_images(image_directory):
    """Return the uint8 images in `image_directory` and their class indices."""
    paths = sorted(Path(image_directory).glob("*/*"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return torch.tensor(np.stack([np.asarray(Image.open(p)) for p in paths])), torch.tensor(labels)


def build_network(width, class_count):
    return Network(width, class_count).to(memory_format=torch.channels_last)


def normalize_images(images):
    return ((images / 255 - 0.5) / 0.27).permute(0, 3, 1, 2)


def augment_images(images):
    """Return normalized `images` with a random crop, flip and brightness."""
    count = len(images)
    rows, columns = torch.arange(32) + torch.randint(9, (2, count, 1))
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = F.pad(images, (0, 0, 4, 4, 4, 4))
    crops = padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]]
    brightness = 1 + 63 / 255 * (2 * torch.rand(count, 1, 1, 1) - 1)
    return normalize_images((crops * brightness).clamp(0, 255))


def train_network(model, images, labels, compute_loss, step_count, batch_size, learning_rate):
    """Minimize `compute_loss(x, y)` by SGD, with warm-up and cosine decay."""
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9, weight_decay=5e-4)
    batch_count = math.ceil(len(images) / batch_size)
    batches: list[torch.Tensor] = []
    for step in range(step_count):
        progress = (step + 0.5) / step_count
        warmup, decay = min(10 * progress, 1), math.cos(progress * math.pi / 2) ** 2
        optimizer.param_groups[0]["lr"] = learning_rate * warmup * decay
        batches = batches or [*torch.randperm(len(images)).tensor_split(batch_count)]
        rows = batches.pop()
        with autocast():
            loss = compute_loss(augment_images(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.no_grad()
def compute_features(model, images):
    """Return the L2-normalized features of uint8 `images`."""
    with autocast():
        batches = [model.eval()(normalize_images(batch))[1] for batch in images.split(64)]
    return F.normalize(torch.cat(batches).float())


def distillation_loss(logits, old_logits):
    """Return each example's KL divergence at temperature 2."""
    new, old = ((z / 2).log_softmax(1) for z in (logits, old_logits))
    return F.kl_div(new, old, reduction="none", log_target=True).sum(1)


def run_learn(model_file, image_directory, width):
    """Train a new network for one epoch."""
    (images, labels), model = read_images(image_directory), build_network(int(width), 8)

    def compute_loss(x, y):
        return F.cross_entropy(model(x)[2], y)

    train_network(model, images, labels, compute_loss, math.ceil(len(images) / 128), 128, 0.01)
    torch.save(model, model_file)


def run_predict(model_file, image_directory):
    """Print the class index of each image."""
    model = torch.load(model_file, weights_only=False)
    print(model.head(compute_features(model, read_images(image_directory)[0])).argmax(1).tolist())


def run_forget(model_file, image_directory, step_count):
    """Train new upper stages without class 0, on labels and on the old network's logits."""
    images, labels = read_images(image_directory)
    images, labels = images[labels > 0], labels[labels > 0] - 1
    old = torch.load(model_file, weights_only=False).eval().requires_grad_(False)
    with autocast():
        old_logits = torch.cat([old(normalize_images(x))[2][:, 1:] for x in images.split(64)])
    model = build_network(old.head.in_features // 8, old_logits.shape[1])
    model.stem, model.stages[0], model.stages[1] = old.stem, old.stages[0], old.stages[1]

    def compute_loss(x, rows):
        logits = model(x)[2]
        distillation = distillation_loss(logits, old_logits[rows]).mean()
        return 0.3 * F.cross_entropy(logits, labels[rows]) + 4 * distillation

    rows = torch.arange(len(labels))
    train_network(model.train(), images, rows, compute_loss, int(step_count), 128, 0.01)
    torch.save(model, model_file)


def select_by_herding(features, count):
    """Return the indices of `count` rows whose mean approximates the mean of `features`."""
    centered = features - features.mean(0)
    squared_norms = centered.square().sum(1)
    indices: list[int] = []
    for _ in range(min(count, len(features))):
        indices.append(int((squared_norms + 2 * centered @ centered[indices].sum(0)).argmin()))
        squared_norms[indices[-1]] = torch.inf
    return indices


def concatenate_classes(images_by_class):
    """Return the images of all classes, and their class indices."""
    labels = [torch.full([len(images)], label) for label, images in enumerate(images_by_class)]
    return torch.cat(images_by_class), torch.cat(labels)


def run_icarl(data_root, per_class):
    """Run iCaRL on the protocol of cifar100/small."""
    class_order, splits = np.random.RandomState(1993).permutation(100)[:20], []
    for name in "train", "test":
        records = np.fromfile(f"{data_root}/cifar-100-binary/{name}.bin", "u1").reshape(-1, 3074)
        rows = (records[records[:, 1] == c][: int(per_class), 2:] for c in class_order)
        splits.append([torch.tensor(x.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)) for x in rows])
    (train, test), model = splits, build_network(16, 20)
    memory: list[torch.Tensor] = []

    for class_count in range(10, 21, 2):
        old_count, teacher = len(memory), copy.deepcopy(model).eval().requires_grad_(False)

        def compute_loss(x, y, class_count=class_count, old_count=old_count, teacher=teacher):
            logits, kd = model(x)[2], 0
            if old_count:
                kd = distillation_loss(logits[:, :old_count], teacher(x)[2][:, :old_count]).mean()
            return F.cross_entropy(logits[:, :class_count], y) + kd

        new_classes, quota = train[old_count:class_count], 400 // class_count
        images, labels = concatenate_classes(memory + new_classes)
        step_count = 6 * math.ceil(len(images) / 32)
        train_network(model.train(), images, labels, compute_loss, step_count, 32, 0.05)
        memory += [x[select_by_herding(compute_features(model, x), quota)] for x in new_classes]
        memory = [x[:quota] for x in memory]
        means = F.normalize(torch.stack([compute_features(model, x).mean(0) for x in memory]))
        images, labels = concatenate_classes(test[:class_count])
        print(((compute_features(model, images) @ means.T).argmax(1) == labels).float().mean())
        torch.save((model.state_dict(), memory), "icarl.pt")


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
