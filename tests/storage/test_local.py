import pytest

from mindllm import storage
from mindllm.errors import UserError


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "new" / "folder" / "file"
    storage.write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), storage.atomic_write(path) as file:
        file.write(b"half")
        file.flush()
        assert path.read_text() == "old"
        raise KeyboardInterrupt
    assert [(found.name, found.read_text()) for found in path.parent.iterdir()] == [("file", "old")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_reads_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{"名": 1}\r\n'.encode(encoding))
    assert storage.read_json(tmp_path / "a.json") == {"名": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [('{\n"a": }', "line 2"), ("[]", "one JSON object"), ("[" * 100_000, "not valid JSON")],
    ids=len,
)
def test_bad_json_names_the_file(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=f"a.json.*{message}"):
        storage.read_json(tmp_path / "a.json")
