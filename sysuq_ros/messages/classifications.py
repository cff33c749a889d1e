"""vision_msgs/Classification, and the Classification2D of Noetic and Foxy."""

from collections.abc import Mapping

from sysuq_ros.messages.cdr import CdrReader, CdrWriter


def decode_classification(message: bytes, ros1: bool = False) -> tuple[int, dict[str, float]]:
    """Return the stamp in nanoseconds, and the score of each class."""
    reader = CdrReader(message, ros1)
    stamp_ns, _ = reader.read_header()
    scores = {}
    for _ in range(reader.read_number("I")):
        class_name = str(reader.read_number("q")) if ros1 else reader.read_string()  # Noetic's class ids are integers
        scores[class_name] = reader.read_number("d")
    return stamp_ns, scores


def encode_classification(stamp_ns: int, frame_id: str, scores: Mapping[str, float]) -> bytes:
    writer = CdrWriter().write_header(stamp_ns, frame_id).write_number("I", len(scores))
    for class_name, score in scores.items():
        writer.write_string(class_name).write_number("d", score)
    return writer.to_bytes()
