"""Read KITTI tracking labels: frame (from 0), id, type, truncation, occlusion, angle, then the corners."""

from sysuq_ros.core.boxes import IGNORE_REGION_CLASS
from sysuq_ros.recordings.csv_tables import read_table
from sysuq_ros.recordings.labels.document import DocumentBuilder, LabelDocument, NumberedFrames
from sysuq_ros.recordings.labels.files import LabelFiles

COLUMN_COUNT = 17
TYPE_COLUMN = 2
NUMERIC_COLUMNS = (0, 1, 3, 4, 6, 7, 8, 9)
# As in KITTI's evaluation, a detection of a van, a sitting person, or a truncated or fully occluded object is ignored.
RESERVED_CLASS_BY_TYPE = {
    "dontcare": IGNORE_REGION_CLASS,
    "van": "distractor",
    "person": "distractor",
    "person_sitting": "distractor",
}
MAX_OCCLUSION_LEVEL = 2


def read_kitti(files: LabelFiles) -> LabelDocument:
    table = read_table(files.document)
    builder = DocumentBuilder(files.document)
    for row, values in zip(table.rows, table.parse_columns(NUMERIC_COLUMNS).tolist(), strict=True):
        frame_index, track_id, truncation, occlusion, left, top, right, bottom = values
        object_type = row.cells[TYPE_COLUMN].lower()
        is_ignored = truncation > 0 or occlusion > MAX_OCCLUSION_LEVEL
        class_name = RESERVED_CLASS_BY_TYPE.get(object_type, "ignore" if is_ignored else object_type)
        builder.add_box(int(frame_index), class_name, (left, top, right, bottom), int(track_id))
    return builder.build(NumberedFrames(first_number=0))
