from hypothesis import given
from hypothesis import strategies as st

from sysuq_ros.reports.notes import merge_repeated_notes


def test_merge_repeated_notes_lists_recordings_of_equal_note():
    notes = [f"clip{index}: 30 Hz is assumed" for index in range(81)]
    assert merge_repeated_notes(notes) == ["clip0, clip1, clip2, clip3, clip4 and 76 more: 30 Hz is assumed"]


def test_merge_repeated_notes_attributes_differing_numbers_to_one_recording():
    notes = ["north: north/gt.txt has 3 empty boxes", "other note", "south: south/gt.txt has 1,200 empty boxes"]
    assert merge_repeated_notes(notes) == ["north, south: as in north, north/gt.txt has 3 empty boxes", "other note"]


def test_merge_repeated_notes_separates_sides_of_comparison():
    notes = [f"The {side} detector: {name}: it is late" for side in ("old", "new") for name in "ab"]
    assert merge_repeated_notes(notes) == [f"The {side} detector: a, b: it is late" for side in ("old", "new")]


@given(st.lists(st.tuples(st.sampled_from("ABC"), st.text("xy :", min_size=1))))
def test_merge_repeated_notes_loses_no_text_or_recording(pairs):
    lines = merge_repeated_notes(f"{name}: {text}" for name, text in pairs)
    merged_pairs = [line.split(": ", 1) for line in lines]
    assert {(name, text) for names, text in merged_pairs for name in names.split(", ")} == set(pairs)
    assert len(lines) == len({text for _, text in pairs})
