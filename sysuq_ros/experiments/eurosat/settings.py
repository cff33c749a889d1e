"""The settings of the EuroSAT study."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sysuq_ros.core.errors import InputError, suggest_choice

# The networks of Bhattacharjee and Jung (2024).
DEFAULT_NETWORKS = ("resnet50", "inception_v3", "densenet161", "mobilenetv2_100")


@dataclass(frozen=True)
class EurosatSettings:
    data_directory: Path  # with a subdirectory of images for each class
    model_directory: Path  # a network without an ONNX file here is trained
    networks: Sequence[str]  # timm model names
    from_scratch: Sequence[str]  # the networks to train without pretrained weights
    stored_logits: Sequence[Path]  # .npz files with the logits of additional networks
    epochs: float
    image_size: int  # the side length of the networks' input, in pixels

    def __post_init__(self) -> None:
        for name in self.from_scratch:
            if name not in self.networks:
                hint = suggest_choice(name, self.networks)
                raise InputError(f"`scratch=` names '{name}', which is not a network of the study: {hint}")
