"""Train the small FCOS detector from scratch on labelled recordings."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.core.temporary_directories import create_temporary_directory
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.recordings.signatures import create_stored_signature
from sysuq_ros.training.crops import CropSampler
from sysuq_ros.training.export import export_onnx
from sysuq_ros.training.fcos import DenseFcos, Fcos, compute_fcos_loss
from sysuq_ros.training.optimization import train_network

FRAMES_PER_STEP = 8
CROPS_PER_FRAME = 3
LEARNING_RATE = 6e-3


def train_detector(
    recordings: Sequence[Recording],
    output_path: Path,
    *,
    step_count: int,
    longest_side: int,
    seed: int,
    progress: ProgressCallback,
) -> None:
    """Train on `recordings`, downscaled to `longest_side` pixels at most, and export to the ONNX file `output_path`."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    with create_temporary_directory() as temporary_directory:
        advance = progress("Collecting", sum(len(recording.stamps_ns) for recording in recordings))
        sampler = CropSampler(recordings, longest_side, Path(temporary_directory), advance)
        network = Fcos(len(sampler.classes))

        def compute_batch_loss() -> torch.Tensor:
            images, corners, labels = sampler.sample_batch(rng, FRAMES_PER_STEP, CROPS_PER_FRAME)
            outputs = network(torch.as_tensor(images).permute(0, 3, 1, 2) / 255)
            return compute_fcos_loss(outputs, torch.as_tensor(corners, dtype=torch.float32), torch.as_tensor(labels))

        train_network(network, compute_batch_loss, step_count, LEARNING_RATE, progress)
    metadata = {
        "layout": "fcos_dense",
        "classes": sampler.classes,
        "trained_on": [list(recording.get_extent()) for recording in recordings],
        "training_signatures": [
            create_stored_signature(recording, [recording.truth]).model_dump() for recording in recordings
        ],
    }
    export_onnx(DenseFcos(network), torch.zeros(1, 3, *sampler.input_size[::-1]), metadata, output_path)
