import pytest
from support.scenes import write_street_scene

from sysuq_ros.core.progress import ignore_progress
from sysuq_ros.datasets.dataset import load_tracking_dataset
from sysuq_ros.evaluation.cross_validation import fit_tracker
from sysuq_ros.evaluation.settings import EvaluationSettings


@pytest.fixture(scope="session")
def street_settings(tmp_path_factory):
    return EvaluationSettings(recordings=[write_street_scene(tmp_path_factory.mktemp("street"))])


@pytest.fixture(scope="session")
def street_dataset(street_settings):
    return load_tracking_dataset(street_settings, ignore_progress)


@pytest.fixture(scope="session")
def fitted_trackers(street_dataset, street_settings):
    return {name: fit_tracker(name, street_dataset, street_settings) for name in ("regression", "histogram")}
