"""The labelled airborne clips in SYSUQ_DATA, and the detector that was trained on every third of them."""

import os
from pathlib import Path


def list_held_out_clips() -> list[Path]:
    """Return the 81 clips that the detector was not trained on."""
    clips = sorted(path for path in Path(os.environ["SYSUQ_DATA"], "airborne").iterdir() if path.is_dir())
    del clips[::3]
    return clips


def get_model_path() -> Path:
    return Path(os.environ["SYSUQ_DATA"], "models/airborne_fcos.onnx")
