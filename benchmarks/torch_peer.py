"""The classifier's network and training step in plain PyTorch."""

import copy
import os

import torch
from torch import nn
from torch.nn import functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def autocast():
    """Return a context that selects bfloat16 if the environment has BFLOAT16, and else float32."""
    return torch.autocast(DEVICE, torch.bfloat16, enabled="BFLOAT16" in os.environ)


def build_conv_norm(in_channels, out_channels, kernel_size=3, stride=1):
    """Return a convolution followed by batch normalization."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """A basic ResNet block, which halves the resolution when it doubles the channels."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = build_conv_norm(in_channels, out_channels, 3, stride)
        self.conv2 = build_conv_norm(out_channels, out_channels)
        self.shortcut = nn.Identity()
        if stride > 1:
            self.shortcut = build_conv_norm(in_channels, out_channels, 1, stride)

    def forward(self, x):
        return F.relu(self.conv2(F.relu(self.conv1(x))) + self.shortcut(x))


class Stage(nn.Module):
    """Two residual blocks, channel attention and optional spatial attention."""

    def __init__(self, in_channels, channels, spatial):
        super().__init__()
        hidden_size = max(channels // 16, 4)
        self.blocks = nn.Sequential(*(ResidualBlock(n, channels) for n in (in_channels, channels)))
        squeeze, excite = nn.Linear(channels, hidden_size), nn.Linear(hidden_size, channels)
        self.channel_attention = nn.Sequential(squeeze, nn.ReLU(), excite, nn.Sigmoid())
        self.spatial_attention = nn.Conv2d(2, 1, 7, padding=3, bias=False) if spatial else None

    def forward(self, x):
        x = self.blocks(x)
        x = x * self.channel_attention(x.mean((2, 3)))[..., None, None]
        if self.spatial_attention:
            x = x * self.spatial_attention(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()
        return x


class Network(nn.Module):
    """ResNet-18 with attention. It returns stage 3's feature map, the features and the logits."""

    def __init__(self, width, class_count):
        super().__init__()
        widths = [width, width, 2 * width, 4 * width, 8 * width]
        self.stem = build_conv_norm(3, width)
        self.stages = nn.ModuleList(Stage(widths[i], widths[i + 1], i >= 2) for i in range(4))
        self.class_embeddings = nn.Parameter(torch.randn(class_count, widths[-1]) * 0.02)
        self.head = nn.Linear(widths[-1], class_count)

    def forward(self, x):
        feature_maps = [F.relu(self.stem(x))]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        pooled, embeddings = feature_maps[-1].mean((2, 3)), self.class_embeddings
        features = pooled * 2 * ((pooled @ embeddings.T).softmax(1) @ embeddings).sigmoid()
        return feature_maps[3], features, self.head(features)


def build_train_step(width, batch_size, distill, precision, compile_mode=None):
    """Return an SGD step on a batch that is already on the device and needs no augmentation.

    `compile_mode` is the `torch.compile` mode of the forward and backward passes; None is eager.
    """
    torch.backends.cudnn.benchmark = True
    bfloat16 = precision == "bfloat16"
    layout = torch.channels_last if bfloat16 or DEVICE == "cpu" else torch.contiguous_format
    model = Network(width, 20).to(DEVICE, memory_format=layout)
    teacher = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    x = torch.randn(batch_size, 3, 32, 32, device=DEVICE).contiguous(memory_format=layout)
    y, exemplars = torch.randint(20, (batch_size,), device=DEVICE), slice(batch_size // 3)

    def compute_loss():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            maps, features, logits = model(x)
            loss = F.cross_entropy(logits, y)
            if distill:
                old_maps, old_features, old_logits = teacher(x)
                new, old = ((z[:, :10] / 2).log_softmax(1) for z in (logits, old_logits))
                kd = F.kl_div(new, old, reduction="batchmean", log_target=True)
                drift = F.normalize(features[exemplars]) - F.normalize(old_features[exemplars])
                svdl = 0.7 * drift.square().sum(1).mean()
                svdl = svdl + 0.3 * F.mse_loss(maps[exemplars], old_maps[exemplars])
                loss = loss + 0.7 * kd + 0.4 * svdl
        return loss

    forward = torch.compile(compute_loss, mode=compile_mode) if compile_mode else compute_loss

    def train_step():
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss

    return train_step
