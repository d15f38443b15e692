import pytest

from v41.settings.whole_file import replacing, write_whole


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "new folder" / "file"
    write_whole(path, b"old", private=True)
    with pytest.raises(OSError, match="full"), replacing(path) as partial:
        partial.write_bytes(b"half")
        raise OSError("full")
    assert (list(path.parent.iterdir()), path.read_bytes(), path.stat().st_mode & 0o777) == ([path], b"old", 0o600)
