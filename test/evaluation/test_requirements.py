import re

import pytest

from sysuq_ros import InputError
from sysuq_ros.evaluation.requirements import parse_requirement


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("miss_rate<0.3", "miss_rate<0.3"),
        (" Miss_Rate <= 30 % ", "miss_rate<=0.3"),
        ("detector.by_class.traffic light.recall>.8", "traffic light.recall>0.8"),
        ("recall[car]>0.8", "car.recall>0.8"),
        ("trackers.naive.hota>=5e-1", "naive.hota>=0.5"),
        ("car.recall>90% WHERE Size >= 32.0 px and tag == Night", "car.recall>0.9 where size>=32, tag=night"),
        ("motp<0.4 where distance<20m,zone!=dock", "motp<0.4 where distance<20, zone!=dock"),
        ("recall>0.9 where tag=rain and fog", "recall>0.9 where tag=rain and fog"),
    ],
)
def test_parse_requirement_normalizes_text(text, expected):
    assert str(parse_requirement(text)) == expected


@pytest.mark.parametrize(
    ("text", "expected_values"),
    [
        ("miss_rate", ["'miss_rate'", "'miss_rate<0.3'"]),
        ("miss_rate<0,3", ["'miss_rate<0,3'"]),
        ("miss_rate<nan", ["'miss_rate<nan'"]),
        ("mis_rate<0.3", ["'mis_rate'", "'miss_rate'"]),
        ("miss_rate>0.3", ["miss_rate>0.3", "miss_rate<0.3"]),
        ("recall>80", ["recall>80", "0 to 1"]),
        ("recall>0.9 where", ["'where size>=32"]),
        ("recall>0.9 where sise>3", ["'sise'", "'size'"]),
        ("recall>0.9 where size=32", ["'size=32'", "size>=20"]),
        ("recall>0.9 where distance<20 ft", ["'distance<20 ft'", "in m"]),
        ("recall>0.9 where size>3,5", ["'5'"]),
        ("recall>0.9 where tag>night", ["tag=night"]),
        ("hazard_share<0.1 where size>32", ["hazard_share", "min_size"]),
    ],
)
def test_parse_requirement_rejects_invalid_text(text, expected_values):
    with pytest.raises(InputError, match=".*".join(map(re.escape, expected_values))):
        parse_requirement(text)
