"""Tables of costs, scores and driving scenes."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sysuq_ros import InputError
from sysuq_ros.experiments.driving.log_reader import read_scenes
from sysuq_ros.recordings.cost_tables import read_costs
from sysuq_ros.recordings.csv_tables import read_table
from sysuq_ros.recordings.score_tables import read_scores

ROW_COUNT = 300
RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=ROW_COUNT)
LOGITS = 4 * np.eye(3)[LABELS] + RNG.normal(size=(ROW_COUNT, 3))
METADATA_COLUMNS = {"timestamp": 1.7e9 + np.arange(ROW_COUNT) / 10, "y_pred": LABELS, "Unnamed: 0": range(ROW_COUNT)}
UNKNOWN_COLUMNS = {"fold": LABELS, "clock": np.arange(ROW_COUNT) / 99, "altitude": RNG.normal(500, 1, ROW_COUNT)}


def write_table(text, filename="table.csv"):
    path = Path(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def parse_costs(text):
    return read_costs([write_table(text)], (), require_costs=True)[0]


@pytest.mark.parametrize("text", ["group,l,cost\n#1,0.1,9\nb,0.1,0\n", "cost,l\n#DIV/0!,0.1\n0,0.1\n"])
def test_costs_reject_value_that_resembles_comment(text):
    with pytest.raises(InputError, match=r"line 2: '#.*comment"):
        parse_costs(text)


def test_costs_skip_only_unquoted_comments():
    assert parse_costs('#runs of May\ngroup,l,cost\n"#1",0.1,9\n# b,0.1,5\nc,0.1,0\n').cost.tolist() == [9, 0]


def test_costs_normalize_group_names():
    observations = parse_costs("group,l,cost\nrun \u00e9,0,1\nRun\u00a0\u00e9,0,1\nrun e\u0301,0,1\nother,0,1\n")
    assert observations.group.tolist() == [1, 1, 1, 0]


def test_costs_reject_summary_row():
    with pytest.raises(InputError, match="line 4: 'Total'"):
        parse_costs("run,l,cost\na,0.1,1\nb,0.1,2\nTotal,0.2,3\n")


def test_costs_reject_misspelled_group_column(sysuq):
    sysuq("spec", write_table("cost,l,grp\n0,0.1,north\n"), "--threshold", 1, "--alpha", 0.1, error="'group'")


@pytest.mark.parametrize("header", ["Cost (m),L (px),Group (flight)", "cost[m],l,group", '"Cost\n(m)",l,group'])
@pytest.mark.parametrize("level_columns", [(), ("l",)])
def test_costs_read_header_with_units(header, level_columns):
    observations, levels = read_costs([write_table(f"{header}\n9,0.1,b\n2,0.1,a\n")], level_columns, False)
    assert (observations.cost.tolist(), observations.group.tolist(), levels) == ([9, 2], [1, 0], ("l",))


@pytest.mark.parametrize("name", ["stop_cost", "TotalCost", "cost m", "costs", "cots", "C", "loss", "group_id"])
def test_costs_reject_column_that_resembles_missing_one(name):
    with pytest.raises(InputError, match=f"'{name.lower()}' would be ignored"):
        read_costs([write_table(f"{name},l\n9,0.1\n")], ("l",), require_costs=False)


def test_costs_name_ignored_numbers_without_cost_column(caplog):
    read_costs([write_table("distance,l,route\n9,0.1,north\n")], ("l",), require_costs=False)
    assert caplog.messages[0].endswith("only l is checked, and not 'distance'")


CELL_TEXTS = st.text('ab#,;"\n \u2028', max_size=6).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(CELL_TEXTS, CELL_TEXTS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_table_reads_quoted_cells_as_csv_module_writes_them(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([("z", "group"), *rows])
    assert [tuple(row.cells) for row in read_table(path, ["z", "group"]).rows] == rows


def test_costs_count_lines_of_quoted_cell():
    with pytest.raises(InputError, match="line 4: 'x'"):
        parse_costs('note,l,cost\n"first\n# second",0.1,1\nplain,0.1,x\n')


def test_costs_reject_unclosed_quote():
    with pytest.raises(InputError, match="line 2: a quote is not closed"):
        parse_costs('cost,l,note\n0,0.1,"wet\n9,0.1,dry\n')


def test_costs_ignore_unrelated_column(sysuq):
    sysuq("spec", write_table("cost,l,route\n0,0.1,north\n"), "--threshold", 1, "--alpha", 0.1, status=3)


@pytest.mark.parametrize("delimiter", [",", " "])
def test_scores_use_numpy_comment_header(delimiter):
    header = delimiter.join(("car", "bus", "label"))
    np.savetxt("a.csv", [[-1, 2, 1], [3, -2, 0]], fmt="%g", delimiter=delimiter, header=header)
    scores = read_scores(Path("a.csv"), None)
    assert (scores.classes, scores.values.tolist(), scores.labels) == (("car", "bus"), [[-1, 2], [3, -2]], ["1", "0"])


def test_scores_ignore_text_column():
    path = write_table("car,bus,label,note\n0.9,0.1,car,checked\n0.2,0.8,bus,\n")
    assert read_scores(path, None).classes == ("car", "bus")


def test_scores_reject_non_numeric_cell():
    with pytest.raises(InputError, match="line 2: 'n/a'"):
        read_scores(write_table("car,bus,label\nn/a,0.1,car\n0.2,0.8,bus\n"), None)


def write_logits(column_name, label_values):
    """Write LOGITS as the classes a, b and c, preceded by the extra column `column_name`."""
    column = (METADATA_COLUMNS | UNKNOWN_COLUMNS)[column_name]
    rows = [
        f"{value},{a},{b},{c},{label_values[label]}\n"
        for value, (a, b, c), label in zip(column, LOGITS, LABELS, strict=True)
    ]
    return write_table(f"{column_name},a,b,c,label\n" + "".join(rows))


@pytest.mark.parametrize("label_values", ["abc", "012"])
@pytest.mark.parametrize("column_name", METADATA_COLUMNS)
def test_scores_ignore_metadata_column(column_name, label_values):
    assert read_scores(write_logits(column_name, label_values), None).classes == ("a", "b", "c")


@pytest.mark.parametrize("label_values", ["abc", "012"])
@pytest.mark.parametrize("column_name", UNKNOWN_COLUMNS)
def test_scores_with_unknown_column_require_classes(column_name, label_values):
    path = write_logits(column_name, label_values)
    with pytest.raises(InputError, match=f"'{column_name}'.*`classes=`"):
        read_scores(path, None)
    assert read_scores(path, None, ["a", "b", "c"]).classes == ("a", "b", "c")


def test_calibrate_passes_classes_to_score_reader(sysuq):
    arguments = ("calibrate", write_logits("altitude", "abc"), "-o", "calibration.json")
    sysuq(*arguments, error="'altitude'")
    assert "a, b, c" in sysuq(*arguments, "--classes", "a,b,c").out


@pytest.fixture
def driving_log(tmp_path):
    """A log with the scene scene-1 and a map of Boston, but no scenes.csv."""
    write_table(f"0 4 Car {'-1 ' * 10}1 0 2 0 1\n", "label/val/scene-1.txt")
    write_table(json.dumps({"a": {"points": [[0, 0, 0], [1, 0, 0]]}}), "lanes/boston.json")
    return tmp_path


def test_scene_table_is_case_insensitive(driving_log):
    write_table("Scene;City\nScene-1;Boston\n", "scenes.csv")
    assert read_scenes(driving_log, "val")[0][0].lanes is not None


def test_scene_table_rejects_city_without_map(driving_log):
    write_table("scene,city\nscene-1,bostn\n", "scenes.csv")
    with pytest.raises(InputError, match="'bostn'"):
        read_scenes(driving_log, "val")
