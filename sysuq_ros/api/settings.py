"""The one conversion from a study and options to a command's settings model."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from sysuq_ros.api.study_file import Study, read_fitted_name
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import Settings, validate_settings
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.evaluation.settings import ALL_PERTURBATIONS, to_sequence
from sysuq_ros.inference.model_source import PythonModelSource
from sysuq_ros.inference.settings import DetectorSettings
from sysuq_ros.recordings.source import ReaderSettings

CommandSettingsT = TypeVar("CommandSettingsT", bound=DatasetSettings)

# The options that set a key of the same name inside a section. Any other option is a top-level key.
SECTION_BY_OPTION = {
    **dict.fromkeys(ReaderSettings.model_fields, "streams"),
    **dict.fromkeys(DetectorSettings.model_fields, "detector"),
    "alpha": "specification",
    "sweep": "robustness",
    "false_confirmation": "tracker",
}


def build_settings(settings_type: type[CommandSettingsT], study: Study, options: Mapping[str, Any]) -> CommandSettingsT:
    """Return the validated settings of one command.

    Args:
        settings_type: The command's settings model. Keys of the study file that it lacks belong to other commands.
        study: The recordings or the study file.
        options: Values by keyword name, which take precedence over the study file. None means not given.
    """
    values = {key: value for key, value in study.get_values().items() if key in settings_type.model_fields}
    options = {name: _normalize_option(name, value) for name, value in options.items() if value is not None}
    added_requirements = options.pop("require", None)
    perturbation = options.pop("perturbation", None)

    # Whole sections come first, so that `alpha=` overrides `specification={"alpha": ...}`.
    for name in sorted(options, key=SECTION_BY_OPTION.__contains__):
        if section := SECTION_BY_OPTION.get(name):
            _merge_value(values, section, {name: options[name]})
        else:
            _merge_value(values, name, options[name])
    if added_requirements is not None:
        values["requirements"] = [*to_sequence(values.get("requirements")), *to_sequence(added_requirements)]
    if perturbation is not None:
        _apply_perturbation_option(values, perturbation, options.get("sweep"))
    settings = validate_settings(settings_type, values, "")
    model = settings.detector.model
    is_study_model = model is study.get_values().get("detector", {}).get("model")
    if isinstance(model, PythonModelSource) and is_study_model and not study.allows_commands:
        raise InputError(f"the study imports the model {model}, which runs code: review it, and add `allow_commands=`")
    return settings


def _normalize_option(name: str, value: Any) -> Any:
    if isinstance(value, Settings):
        return {key: getattr(value, key) for key in value.model_fields_set}
    if name in ("detections", "camera_info"):  # a topic or a path
        return str(value)
    if name == "tracks" and isinstance(value, Mapping):
        return {tracker_name: str(source) for tracker_name, source in value.items()}
    if name == "fitted" and isinstance(value, str | PathLike):
        return {read_fitted_name(Path(value)): Path(value)}
    return value


def _merge_value(values: dict[str, Any], key: str, value: Any) -> None:
    """Set `values[key]` to `value`. A mapping keeps the existing keys that it does not set."""
    values[key] = {**values.get(key, {}), **value} if isinstance(value, Mapping) else value


def _apply_perturbation_option(values: dict[str, Any], perturbation: Any, sweep: bool | None) -> None:
    """Sweep a single perturbation and search its breaking point. For several, only search the breaking points."""
    items = list(perturbation) if isinstance(perturbation, list | tuple) else [perturbation]
    names_several = any(isinstance(item, str) and ("," in item or item.lower() == ALL_PERTURBATIONS) for item in items)
    if len(items) == 1 and not names_several:
        _merge_value(values, "robustness", {"perturbation": items[0]})
        values["stress"] = [] if sweep is False else items
    else:
        _merge_value(values, "robustness", {"sweep": False})
        values["stress"] = items
