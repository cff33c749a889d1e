"""Match a model to the stored calibrations and fitted files that are applied to its outputs."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from types import MappingProxyType

from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import read_json
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.settings import validate_settings
from sysuq_ros.inference.settings import DetectorSettings

Origins = Mapping[str, Provenance]  # by the name of the file in error messages
NO_ORIGINS: Origins = MappingProxyType({})


def read_origins(paths: Iterable[str | PathLike[str] | None]) -> dict[str, Provenance]:
    """Return the key `origin` of each calibration or fitted file in `paths`. Every format of both kinds has it."""
    origins = {}
    for path in map(Path, filter(None, paths)):
        content = read_json(path)
        if not isinstance(content, dict) or "origin" not in content:
            raise InputError(f"{path} is not a calibration or a fitted tracker file: check the path")
        origins[str(path)] = validate_settings(Provenance, content["origin"], path)
    return origins


def adopt_preprocessing(settings: DetectorSettings, origins: Origins) -> DetectorSettings:
    """Return `settings` with the legacy preprocessing if one of `origins` was made with it, unless they name a mode."""
    has_legacy_origin = any(origin.preprocessing_mode == "legacy" for origin in origins.values())
    if has_legacy_origin and settings.preprocessing is None and isinstance(settings.model, Path):
        return settings.model_copy(update={"preprocessing": "legacy"})
    return settings


def check_origins(model_provenance: Provenance, origins: Origins) -> None:
    """Raise InputError if one of `origins` was made with other weights, preprocessing or decoding."""
    for name, origin in origins.items():
        origin.check_model(name, model_provenance.model_sha256, ())
        origin.check_pipeline(name, model_provenance)


def find_image_size(origins: Origins) -> ImageSize | None:
    return next((origin.resolution for origin in origins.values() if origin.resolution), None)
