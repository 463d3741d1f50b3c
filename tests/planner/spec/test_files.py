import errno
import os
from pathlib import Path

import pytest

from realplan.planner.io.files import parse_json_values, read_json_object, read_text, write_atomically, write_text
from tests.planner.spec.samples import refusal, write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_is_read_as_any_editor_saves_it(tmp_path, encoding, line_end):
    (tmp_path / "file").write_bytes(f"a: é{line_end}b: 2{line_end}".encode(encoding))
    assert read_text(tmp_path / "file", 1) == "a: é\nb: 2\n"


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    (tmp_path / "latin").write_bytes("a: 1\nb: é\n".encode("latin-1"))
    assert "line 2: is not valid Unicode" in refusal(read_text, tmp_path / "latin", 1)
    assert "no such file" in refusal(read_text, tmp_path / "missing", 1)
    assert "cannot be read" in refusal(read_text, tmp_path, 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{\n"a": }', "line 2: is not valid JSON"),
        ("[1]", "expected a JSON object"),
        ("", "is empty"),
        ('{"a": 1,\n}', "comma"),
        ("// note\n{}", "comments"),
        ("[" * 10**5, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_is_refused(tmp_path, text, expected):
    assert expected in refusal(read_json_object, write(tmp_path / "config.json", text), 1)


def test_json_values_are_numbered_by_their_first_lines():
    text = '{"a": 1}\n\n{\n"b": 2\n} [3]\n'
    assert list(parse_json_values(text, Path("f"), "")) == [(1, {"a": 1}), (3, {"b": 2}), (5, [3])]


@pytest.mark.parametrize(
    ("text", "line", "ending"),
    [
        ('{}\n{"a": 1\n{}', 2, "delimiter)"),
        ('{}\n{"a": [1, ]}', 2, "; remove the comma after the last item"),
        ('{"a": ",]" 1}', 1, "delimiter)"),
        ('{"a": "b', 1, "(Unterminated string starting)"),
        ("{}\n// note", 2, "; remove the // comments"),
        ("a,b\n1,2", 1, "; some advice"),
        ("{}\n" + "[" * 10**5, 2, "too long a number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_json_value_is_refused_with_its_line_and_a_hint_that_applies(text, line, ending):
    message = refusal(list, parse_json_values(text, Path("f"), "some advice"))
    assert message.startswith(f"f, line {line}: ")
    assert message.endswith(ending)


def test_an_atomic_write_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    path, seen = write(tmp_path / "state", "old"), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append((os.fstat(descriptor).st_size, path.read_text())))
    write_atomically(path, b"newer")
    assert (seen, path.read_text(), list(tmp_path.iterdir())) == ([(5, "old")], "newer", [path])
    with pytest.raises(FileNotFoundError):
        write_atomically(tmp_path / "removed/state", b"")


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = write(tmp_path / "plan.yaml", "old")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refusal(write_text, path, "new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_pipe_that_has_closed_is_refused_by_name(tmp_path, monkeypatch):
    def closed(path, content):
        raise OSError(errno.EPIPE, "Broken pipe")

    os.mkfifo(pipe := tmp_path / "pipe")
    monkeypatch.setattr(Path, "write_bytes", closed)
    assert refusal(write_text, pipe, "new") == f"{pipe}: cannot be written (Broken pipe)"


def test_writing_keeps_a_link_and_the_permissions(tmp_path):
    target, link = write(tmp_path / "target", "old"), tmp_path / "link"
    target.chmod(0o600)
    link.symlink_to(target)
    write_text(link, "new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o600)


def test_a_place_that_cannot_hold_a_file_is_refused(tmp_path):
    assert "is a folder" in refusal(write_text, Path(tmp_path.anchor), "")
    assert "not a writable folder" in refusal(write_text, write(tmp_path / "file", "") / "plan.yaml", "")
    assert "cannot be written" in refusal(write_text, tmp_path / ("x" * 300), "")
