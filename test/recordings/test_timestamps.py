"""Stamps that are invalid, or far from their neighbours."""

from pathlib import Path

import numpy as np
import pytest

from sysuq_ros import InputError
from sysuq_ros.recordings.image_directory import read_frame_index
from sysuq_ros.recordings.score_tables import read_scores
from sysuq_ros.recordings.timestamps import sort_stamps

STAMPS_NS = 10**18 + np.arange(100) * 10**8


@pytest.mark.parametrize("error_s", [4, -4, 10**6, -(10**6)])
@pytest.mark.parametrize("outlier_indices", [[10], [10, 11, 12], [10, 50], [98]])
def test_sort_stamps_drops_only_outliers(outlier_indices, error_s):
    stamps_ns = STAMPS_NS.copy()
    stamps_ns[outlier_indices] += error_s * 10**9
    order = sort_stamps(stamps_ns, "/detections", 1)
    assert np.flatnonzero(order.sorted_indices < 0).tolist() == outlier_indices
    assert len(order.warnings) == 1


def test_sort_stamps_drops_first_message_that_is_ahead():
    stamps_ns = np.append(STAMPS_NS[-1], STAMPS_NS)
    assert sort_stamps(stamps_ns, "/detections", 1).stamps_ns.tolist() == STAMPS_NS.tolist()


@pytest.mark.parametrize("pass_stamps_ns", [STAMPS_NS, STAMPS_NS[::20]], ids=["long", "short_and_slow"])
def test_sort_stamps_keeps_passes_of_looped_bag(pass_stamps_ns):
    order = sort_stamps(np.tile(pass_stamps_ns, 3), "/detections", 2)
    assert order.stamps_ns.tolist() == pass_stamps_ns.tolist()
    assert (order.sorted_indices >= 0).argmax() == len(pass_stamps_ns)


def test_score_table_names_line_of_nan_stamp():
    Path("scores.csv").write_text("stamp,a,b\n1,0.5,0.5\n\nnan,0.5,0.5\n")
    with pytest.raises(InputError, match=r"scores\.csv, line 4: the stamp nan"):
        read_scores(Path("scores.csv"), None, None)


def test_frame_index_names_line_of_nan_stamp():
    Path("index.csv").write_text("frame,file,sec,nanosec\n1,1.png,nan,0\n")
    with pytest.raises(InputError, match=r"index\.csv, line 2"):
        read_frame_index(Path("index.csv"))
