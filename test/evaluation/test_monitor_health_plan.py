"""The choice of validation cases for the health model."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sysuq_ros.evaluation.health_plan import SamplePlanner, assign_case_types
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS

TYPES = list(BUILTIN_PERTURBATIONS.values())


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=40).filter(any))
def test_case_types_cover_every_type_evenly(sample_counts):
    case_types = assign_case_types(TYPES, sample_counts, 5)
    names = [perturbation_type.name for types in case_types for perturbation_type in types]
    counts = list(map(names.count, BUILTIN_PERTURBATIONS))
    assert max(max(counts) - 1, 1) <= min(counts)
    assert not any(types for types, count in zip(case_types, sample_counts, strict=True) if count == 0)


def test_recording_without_onset_has_no_case():
    planner = SamplePlanner(np.ones(9, bool), 480, TYPES, np.random.default_rng(0))
    assert len(planner.find_case_onsets(5)) == 0
    (types,) = assign_case_types(TYPES, [0], 5)
    assert planner.plan_validation(types, 5).chains == ()
