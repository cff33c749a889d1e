"""The stored description of a recording that a model or a tracker was fitted on."""

from base64 import b64decode

import numpy as np
from pydantic import ValidationInfo, field_validator

from sysuq_ros.core.settings import Settings

DESCRIPTOR_LENGTH = 64
_FRAME_FIELDS = [("frame", "<i4"), ("time_s", "<f4")]
IMAGE_SAMPLE_DTYPE = np.dtype([*_FRAME_FIELDS, ("descriptor", "<f2", DESCRIPTOR_LENGTH)])
BOX_KEY_DTYPE = np.dtype([*_FRAME_FIELDS, ("key", "<u8")])


class StoredSignature(Settings):
    """`recordings/signatures.py` computes it. No image or box can be restored from it."""

    clock_range_s: tuple[float, float] | None  # None unless the stamps are from a real clock
    images: str  # records of IMAGE_SAMPLE_DTYPE, in Base64
    box_keys: str  # records of BOX_KEY_DTYPE, in Base64

    @field_validator("images", "box_keys")
    @classmethod
    def _validate_records(cls, text: str, info: ValidationInfo) -> str:
        np.frombuffer(b64decode(text), IMAGE_SAMPLE_DTYPE if info.field_name == "images" else BOX_KEY_DTYPE)
        return text
