import csv

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sysuq_ros.core.csv_writer import NumberColumn, TextColumn, write_csv_arrays


@given(st.lists(st.floats(-1e9, 1e9) | st.just(np.nan)), st.integers(0, 4), st.text('a,"\n=é', max_size=5))
def test_write_csv_arrays_round_trips_through_csv_reader(tmp_path_factory, values, decimals, text):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    indices = np.arange(len(values)) % 2
    chunk = [TextColumn([text], 0 * indices), TextColumn(["", "x"], indices), NumberColumn(np.array(values), decimals)]
    write_csv_arrays(path, ["first", "second", "value"], [chunk, chunk])
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    escaped_text = f"'{text}" if text.startswith("=") else text
    assert header == ["first", "second", "value"]
    assert [row[:2] for row in rows] == [[escaped_text, "x" * index] for index in indices] * 2
    np.testing.assert_allclose(
        [float(row[2] or "nan") for row in rows], values * 2, atol=0.5001 * 10.0**-decimals, rtol=1e-15
    )
