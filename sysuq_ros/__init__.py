"""System-level uncertainty analysis for learned perception. Each export is imported on first access."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_MODULE_BY_EXPORT = {
    "read": "api.read",
    "evaluate": "api.evaluate",
    "compare": "api.compare",
    "tune": "api.tune",
    "calibrate": "api.calibrate",
    "load_results": "api.load_results",
    "InputError": "core.errors",
    "Recording": "recordings.in_memory",
    "Tracker": "tracking.tracker",
    "TrackerSettings": "tracking.settings",
    "Detector": "inference.detector",
    "DetectorSettings": "inference.settings",
    "Classifier": "inference.classifier",
    "Monitor": "monitor.monitor",
    "PredictionSets": "conformal.sets",
    "normalised_entropy": "conformal.probabilities",
    "softmax": "core.numerics",
    "perturbation": "perturbations.perturbation",
    "perturbation_kind": "perturbations.custom",
    "specification": "analysis.failure_probability",
    "sublevel_set": "analysis.sublevel_search",
    "dece": "metrics.dece",
    "pooled_dece": "metrics.dece",
}
__all__ = [  # noqa: RUF022  # in the order of the API page; a literal, so that type checkers can read it
    "read",
    "evaluate",
    "compare",
    "tune",
    "calibrate",
    "load_results",
    "Recording",
    "InputError",
    "Tracker",
    "TrackerSettings",
    "Detector",
    "DetectorSettings",
    "Classifier",
    "Monitor",
    "PredictionSets",
    "normalised_entropy",
    "softmax",
    "perturbation",
    "perturbation_kind",
    "specification",
    "sublevel_set",
    "dece",
    "pooled_dece",
]

if TYPE_CHECKING:
    from sysuq_ros.analysis.failure_probability import specification
    from sysuq_ros.analysis.sublevel_search import sublevel_set
    from sysuq_ros.api.calibrate import calibrate
    from sysuq_ros.api.compare import compare
    from sysuq_ros.api.evaluate import evaluate
    from sysuq_ros.api.load_results import load_results
    from sysuq_ros.api.read import read
    from sysuq_ros.api.tune import tune
    from sysuq_ros.conformal.probabilities import normalised_entropy
    from sysuq_ros.conformal.sets import PredictionSets
    from sysuq_ros.core.errors import InputError
    from sysuq_ros.core.numerics import softmax
    from sysuq_ros.inference.classifier import Classifier
    from sysuq_ros.inference.detector import Detector
    from sysuq_ros.inference.settings import DetectorSettings
    from sysuq_ros.metrics.dece import dece, pooled_dece
    from sysuq_ros.monitor.monitor import Monitor
    from sysuq_ros.perturbations.custom import perturbation_kind
    from sysuq_ros.perturbations.perturbation import perturbation
    from sysuq_ros.recordings.in_memory import Recording
    from sysuq_ros.tracking.settings import TrackerSettings
    from sysuq_ros.tracking.tracker import Tracker
else:  # hidden from type checkers, which would otherwise accept any misspelled name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_EXPORT:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
