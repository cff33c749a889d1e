from dataclasses import replace

import numpy as np
import pytest
from support.stored import STORED_DIRECTORY

from sysuq_ros import Tracker
from sysuq_ros.evaluation.margin_fitting import (
    MIN_BOX_COUNT,
    SIZE_OFFSET_PX,
    compute_edge_errors,
    fit_box_margins,
    measure_coverage,
)
from sysuq_ros.inference.settings import RUNWAY_TUNED
from sysuq_ros.metrics.matching import select_objects


def test_margins_are_conformal_quantiles():
    errors = np.random.default_rng(0).standard_normal((499, 3)) * (0.02, 0.05, 0.1)
    margins = fit_box_margins([errors[:200], errors[200:]])
    np.testing.assert_allclose(margins.ratios, np.sort(np.abs(errors), axis=0)[450 - 1])  # ceil(0.9 * (499 + 1))


def test_too_few_boxes_give_no_margins():
    assert fit_box_margins([np.zeros((MIN_BOX_COUNT - 1, 3))]) is None


def test_edge_errors_are_relative_to_matched_label(street_dataset):
    recording = street_dataset.load_recording(0)
    objects = select_objects(recording.truth)
    tracks = replace(objects, corners=np.add(objects.corners, (0.5, 3, -0.25, 1)))
    errors = compute_edge_errors(recording, tracks)
    sides = (tracks.corners[:, 2:] - tracks.corners[:, :2])[:, [0, 0, 1]]
    np.testing.assert_allclose(errors * (sides + SIZE_OFFSET_PX), np.broadcast_to((-0.5, 0.25, -1), sides.shape))


def test_coverage_holds_only_for_errors_like_those_of_fit(street_dataset):
    recording = street_dataset.load_recording(0)
    objects, rng = select_objects(recording.truth), np.random.default_rng(0)
    sizes = np.tile(objects.corners[:, 2:] - objects.corners[:, :2], 2)
    fitted_on, similar, noisier = (
        replace(objects, corners=objects.corners + noise * sizes * rng.standard_normal(sizes.shape))
        for noise in (0.02, 0.02, 0.04)
    )
    margins = fit_box_margins([compute_edge_errors(recording, fitted_on)])
    assert measure_coverage(recording, similar, margins).bottom == pytest.approx(0.9, abs=0.05)
    assert measure_coverage(recording, noisier, margins).bottom == pytest.approx(
        0.59, abs=0.08
    )  # erf(1.645 / 2 / 2**0.5)


def test_released_fitted_files_keep_fixed_margin():
    paths = [RUNWAY_TUNED, *STORED_DIRECTORY.rglob("*tuned.json")]
    assert len(paths) > 1
    assert [Tracker(fitted=path).box_margins for path in paths] == [None] * len(paths)
