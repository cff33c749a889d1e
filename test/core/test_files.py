import errno

import pytest

from sysuq_ros.core.files import stage_output


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
def test_stage_output_keeps_existing_files_on_failure(tmp_path, error):
    (tmp_path / "results.json").write_text("earlier")
    with pytest.raises(type(error)), stage_output(tmp_path, overwrite=True, is_directory=True) as staging_path:
        staging_path.mkdir()
        (staging_path / "results.json").write_text("partial")
        raise error
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"results.json": "earlier"}
