import pytest

from sysuq_ros import InputError
from sysuq_ros.core.settings import MAX_YAML_DEPTH, MAX_YAML_NODE_COUNT, read_yaml

EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{k + 1}: &a{k + 1} [*a{k}, *a{k}]\n" for k in range(40))
INVALID_DOCUMENTS = {
    "duplicate key": ("a: 1\nb: 2\na: 3", "line 3: 'a'"),
    "duplicate key with merge": ("a: &a {x: 1}\nb: {<<: *a, z: 1, z: 2}", "line 2: 'z'"),
    "tab": ("a:\n\tb: 1", "line 2"),
    "deep nesting": ("[" * 5000, f" {MAX_YAML_DEPTH} "),
    "exponential alias": (EXPONENTIAL_ALIASES, f" {MAX_YAML_NODE_COUNT} "),
    "recursive alias": ("&a [*a]", f" {MAX_YAML_NODE_COUNT} "),
    "python tag": ("!!python/object/apply:print [1]", "python/object/apply:print"),
}


@pytest.mark.parametrize("case", INVALID_DOCUMENTS)
def test_read_yaml_rejects_invalid_document(tmp_path, case):
    text, expected_message = INVALID_DOCUMENTS[case]
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_yaml(tmp_path / "a.yaml")


def test_read_yaml_resolves_only_whole_words_as_booleans(tmp_path):
    (tmp_path / "a.yaml").write_text("sweep: no\nnames: [x, y, n]")
    assert read_yaml(tmp_path / "a.yaml") == {"sweep": False, "names": ["x", "y", "n"]}
