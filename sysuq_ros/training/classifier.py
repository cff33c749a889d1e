"""Train a timm network on a directory of images with one subdirectory for each class."""

from pathlib import Path

import cv2
import numpy as np
import timm
import torch

from sysuq_ros.core.errors import InputError, suggest_choice, summarize_error
from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.recordings.image_directory import ClassificationDataset
from sysuq_ros.training.export import export_onnx
from sysuq_ros.training.optimization import train_network

BATCH_SIZE = 64
LEARNING_RATE = 2e-3
MIN_STEP_COUNT = 10


class NormalizingClassifier(torch.nn.Module):
    """A network that takes RGB from 0 to 1, so that its exported file requires no preprocessing settings."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network
        data_config = timm.data.resolve_model_data_config(network)
        self.mean, self.deviation = (
            torch.nn.Buffer(torch.tensor(data_config[key]).view(3, 1, 1)) for key in ("mean", "std")
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.network((image - self.mean) / self.deviation)


def train_classifier(
    dataset: ClassificationDataset,
    output_path: Path,
    *,
    network_name: str,
    pretrained: bool,
    epochs: float,
    image_size: int,
    seed: int,
    progress: ProgressCallback,
) -> None:
    """Train `network_name` on `dataset` with random horizontal flips, and export it to the ONNX file `output_path`."""
    class_count = len(dataset.classes)
    if class_count < 2:
        raise InputError(
            f"a classifier requires two classes or more, not {class_count}: add a subdirectory for each class"
        )
    if not timm.is_model(network_name):
        hint = suggest_choice(network_name, timm.list_models())[:80]
        raise InputError(f"timm has no network '{network_name}': {hint}")
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    example_input = torch.zeros(1, 3, image_size, image_size)
    try:
        network = NormalizingClassifier(timm.create_model(network_name, pretrained=pretrained, num_classes=class_count))
        network.eval()(example_input)
    except Exception as error:  # from the model hub, or from a network that requires larger images
        raise InputError(
            f"cannot create {network_name} ({summarize_error(error)}): try `scratch=`, or another `size=`"
        ) from None
    image_count = len(dataset.files)
    step_count = max(round(epochs * image_count / BATCH_SIZE), MIN_STEP_COUNT)
    order = np.concatenate([rng.permutation(image_count) for _ in range(step_count * BATCH_SIZE // image_count + 1)])
    batches = iter(order[: step_count * BATCH_SIZE].reshape(step_count, BATCH_SIZE))

    def compute_batch_loss() -> torch.Tensor:
        rows = next(batches)
        images = np.stack(
            [cv2.resize(dataset.read_image(row), (image_size, image_size))[:, :: rng.choice((-1, 1))] for row in rows]
        )
        logits = network(torch.as_tensor(images).permute(0, 3, 1, 2) / 255)
        return torch.nn.functional.cross_entropy(logits, torch.as_tensor(dataset.labels[rows]))

    train_network(network, compute_batch_loss, step_count, LEARNING_RATE, progress)
    export_onnx(network, example_input, {"layout": "classifier", "classes": dataset.classes}, output_path)
