"""Read Pascal VOC XML: one file per image, as the VOC challenge, LabelImg, roLabelImg, CVAT and Roboflow write it."""

from math import degrees
from xml.etree.ElementTree import Element

from sysuq_ros.core.boxes import NO_ID
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import TextFile
from sysuq_ros.recordings.labels.document import IGNORE_ATTRIBUTES, DocumentBuilder, ImageEntry, LabelDocument, is_true
from sysuq_ros.recordings.labels.files import LabelFiles, parse_xml

CHALLENGE_DATABASE_PREFIX = "The VOC"  # as in "The VOC2007 Database"


def read_voc(files: LabelFiles) -> LabelDocument:
    """Read the XML files. An image without one counts as unlabelled, and a difficult object is ignored."""
    builder = DocumentBuilder(files.path)
    for name, file in files.documents.items():
        if name.suffix.lower() != ".xml":  # the image sets and the colour map of the same export
            continue
        root = parse_xml(file)
        # In a data set, the file's own name identifies the image: `filename` is often stale after a renaming.
        stated_name = root.findtext("filename", "").strip() if files.path == file else ""
        width, height = (int(float(root.findtext(f"size/{key}", "").strip() or 0)) for key in ("width", "height"))
        frame_index = builder.add_image(ImageEntry(stated_name or f"{name.stem}.jpg", (width, height)))
        # The challenge counts pixels from 1 and includes the last one. Labelling tools write plain coordinates.
        first_pixel = int(root.findtext("source/database", "").startswith(CHALLENGE_DATABASE_PREFIX))
        for element in root.iterfind("object"):
            _add_object(builder, frame_index, element, first_pixel, file)
    return builder.build()


def _add_object(builder: DocumentBuilder, frame_index: int, element: Element, first_pixel: int, file: TextFile) -> None:
    def parse_floats(parent: str, *keys: str) -> list[float]:
        try:
            return [float(element.findtext(f"{parent}/{key}", "")) for key in keys]
        except ValueError:
            raise InputError(f"{file} has an object without numbers for {', '.join(keys)}: export it again") from None

    attributes = {
        attribute.findtext("name", "").lower(): attribute.findtext("value", "")
        for attribute in element.iterfind("attributes/attribute")
    }
    flags = [element.findtext("difficult", "").strip(), *map(attributes.get, IGNORE_ATTRIBUTES)]
    if not (class_name := "ignore" if any(map(is_true, flags)) else element.findtext("name", "").strip()):
        raise InputError(f"{file} has an object without a name: export it again")
    if element.find("robndbox") is None:
        left, top, right, bottom = parse_floats("bndbox", "xmin", "ymin", "xmax", "ymax")
        corners = (left - first_pixel, top - first_pixel, right, bottom)
        rotation_deg = float(attributes.get("rotation") or 0)
    else:
        x, y, width, height, angle_rad = parse_floats("robndbox", "cx", "cy", "w", "h", "angle")
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        rotation_deg = degrees(angle_rad)
    builder.add_box(frame_index, class_name, corners, int(attributes.get("track_id") or NO_ID), rotation_deg)
