"""The reference frozen classifier: scikit-learn's SVM on the publisher's PyTorch features.

python benchmarks/torch_frozen.py COMMAND MODEL_FILE [ARGUMENT ...]
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np


def read_config(directory):
    """Return the content of a backbone's config.json."""
    return json.loads(Path(directory, "config.json").read_bytes())


def load_backbone(name="facebook/dinov2-small", image_size=None):
    """Return the functions from PIL images to pixels, and from pixels to L2-normalized features."""
    import torch
    from torch.nn.functional import normalize
    from torch_peer import DEVICE

    is_local = Path(name).is_dir()
    if name.startswith("timm/") or (is_local and "pretrained_cfg" in read_config(name)):
        import timm

        source = "local-dir" if is_local else "hf-hub"
        model = timm.create_model(f"{source}:{name}", pretrained=True, num_classes=0)
        model.to(DEVICE).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda images: torch.stack([*map(transform, images)]), lambda x: normalize(model(x))

    from transformers import AutoImageProcessor, AutoModel

    sizes = {}
    if image_size:
        sizes = {"size": {"shortest_edge": image_size * 8 // 7}, "crop_size": image_size}
    processor = AutoImageProcessor.from_pretrained(name, backend="pil", **sizes)
    model = AutoModel.from_pretrained(name).to(DEVICE).eval()
    tower = getattr(model, "vision_model", model)

    def compute_features(pixels):
        outputs = tower(pixels)
        if model.config.model_type == "vit":  # Its pooler is a further layer, often untrained.
            return normalize(outputs.last_hidden_state[:, 0])
        return normalize(outputs.pooler_output.flatten(1))

    return lambda images: processor(images, return_tensors="pt").pixel_values, compute_features


def extract_features(image_directory):
    """Return the features and labels of the images in `image_directory`."""
    import torch
    from PIL import Image
    from torch_peer import autocast

    (preprocess, model), paths = load_backbone(), sorted(Path(image_directory).glob("*/*"))
    batches = (paths[start : start + 8] for start in range(0, len(paths), 8))
    with torch.inference_mode(), autocast():
        x = np.vstack([model(preprocess([*map(Image.open, batch)])).float() for batch in batches])
    return x, np.array([path.parent.name for path in paths])


def fit_classifier(x, y):
    """Return the contents of a model file: the features `x`, the labels `y` and their SVM."""
    from sklearn.svm import SVC

    return x, y, SVC(C=10, gamma=1).fit(x, y)


def audit_class(x, y, label, image_directory):
    """Print a linear probe's accuracy on `label`, and predictions after few-shot relearning."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

    features, labels = extract_features(image_directory)
    standardized = (features - features.mean(0)) / features.std(0)
    probe = LogisticRegression(alpha=100, class_weight="balanced")
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=4)
    print(cross_val_score(probe, standardized, labels == label, cv=folds))
    target = features[labels == label]
    for shots in (shots for shots in (2, 8, 32) if 2 * shots <= len(target)):
        *_, svm = fit_classifier(np.vstack([x, target[:shots]]), np.append(y, [label] * shots))
        print(svm.predict(features))


def export_backbone(output_path):
    """Write the backbone to `output_path` with `torch.export`."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    torch.export.save(torch.export.export(model, (torch.zeros(2, 3, 224, 224),)), output_path)


def main(command, model_file, *arguments):
    path = Path(model_file)
    empty_model: tuple = np.zeros((0, 384), np.float32), np.zeros(0, str), None
    x, y, svm = pickle.loads(path.read_bytes()) if path.exists() else empty_model
    match command, *arguments:
        case "learn", image_directory:
            pairs = zip((x, y), extract_features(image_directory), strict=True)
            path.write_bytes(pickle.dumps(fit_classifier(*map(np.concatenate, pairs))))
        case "forget", label:
            path.write_bytes(pickle.dumps(fit_classifier(x[y != label], y[y != label])))
        case "rename", old_label, new_label:
            svm.classes_ = np.where(svm.classes_ == old_label, new_label, svm.classes_)
            path.write_bytes(pickle.dumps((x, np.where(y == old_label, new_label, y), svm)))
        case "predict", image_directory:
            print(svm.predict(extract_features(image_directory)[0]))
        case "evaluate", image_directory:
            print(svm.score(*extract_features(image_directory)))
        case "audit", label, image_directory:
            audit_class(x, y, label, image_directory)
        case "export", output_path:
            export_backbone(output_path + ".pt2")
            Path(output_path).write_bytes(pickle.dumps(svm))
        case _:
            print(np.unique(y, return_counts=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
