from dataclasses import replace

import numpy as np
import pytest
from support.tuning import write_recordings

from sysuq_ros import tune


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    paths = write_recordings(tmp_path_factory.mktemp("recordings"), np.random.default_rng(0), 2)
    return tune(paths, trials=40, designs=["naive"])


@pytest.mark.parametrize(("rate_after", "is_named"), [(2580, True), (1400, False), (600, False)])
def test_headline_names_increase_of_false_tracks(report, capsys, rate_after, is_named):
    before = replace(report.before, false_tracks_per_hour=1320)
    replace(report, before=before, after=replace(report.after, false_tracks_per_hour=rate_after)).print_summary()
    output = " ".join(capsys.readouterr().out.split())
    assert (f"false tracks per hour from 1,320 to {rate_after:,}" in output) == is_named
