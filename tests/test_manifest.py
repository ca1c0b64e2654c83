"""Manifests as people and spreadsheets save them."""

from pathlib import Path

import pytest

from svcil_jax.data.manifest import is_manifest, read_manifest
from svcil_jax.errors import InputError

TABLE = "path,label\na/1.png,007\nb/2.png,NA\nb/é.png,café\n"


def read_content(directory, content, name="manifest.csv"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_manifest(path)


@pytest.mark.parametrize(
    "content",
    [
        *(TABLE.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        *(TABLE.replace(",", delimiter) for delimiter in (";", "\t", " , ")),
        *(TABLE.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n,\n", ",,\n")),
        "sep=;\n" + TABLE.replace(",", ";"),
        'Export, 5" prints\n\n' + TABLE,
        TABLE.replace("path,label", ' PATH ,"Label"'),
        TABLE.replace("/", "\\"),
        TABLE.replace("café", "cafe\u0301"),
        TABLE.replace("b/2", "\ufeffpath,label\nb/2"),
        'note;label;id;path\n"x\ny";007;;a/1.png\n1,5;NA;;b/2.png\n;café;;b/é.png',
    ],
)
def test_read_manifest_accepts_table_variant(tmp_path, content):
    paths = [tmp_path / "a/1.png", tmp_path / "b/2.png", tmp_path / "b/é.png"]
    assert read_content(tmp_path, content) == (paths, ["007", "NA", "café"], None)


def test_read_manifest_reads_json_lines_as_text(tmp_path):
    content = '\ufeff{"Path": "/a.png", "label": 7, "id": 1, "box": {"id": 2}}\r\n\n'
    content += '{"id": "x", "path": "c\\\\b.png", "label": "007"}'
    expected = [Path("/a.png"), tmp_path / "c/b.png"], ["7", "007"], ["1", "x"]
    assert read_content(tmp_path, content, "manifest.JSONL") == expected


def test_read_manifest_keeps_backslash_of_existing_file(tmp_path):
    (tmp_path / "a\\b.png").touch()
    assert read_content(tmp_path, "path,label\na\\b.png,x").paths == [tmp_path / "a\\b.png"]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", "", "line 1: expected a header"),
        ("csv", "file,class\na.png,x", "line 1: expected a header.*file,class"),
        ("csv", "path,label", "lists no image"),
        ("csv", b"path,label\n\x81\x8d,x", "unknown encoding"),
        ("csv", "title\npath,label,Label\n", "line 2: the column 'label' is repeated"),
        ("csv", 'path,label,note\na.png,x,"1\n2"\n\nb.png', "line 5: the label is missing"),
        ("csv", "path,label\na.png,big, red", "line 2: it has 3 cells"),
        ("csv", 'path,label,note\na.png,x,"open\nb.png,y,', "line 2: unexpected end"),
        ("csv", 'path,label\na.png,"x\nb.png,y"', "line 2: a cell has a line break"),
        ("csv", "path,label,id\na.png,x,1\nb.png,x,", "line 3: the id is missing"),
        ("csv", "path,label,id\na.png,x,1\nb.png,x,1", "line 3: line 2 has the id '1'"),
        ("tsv", "path\tlabel\n.\tx", "line 2: path must be an image file"),
        ("tsv", "path\tlabel\ngs://bucket/a.png\tx", "line 2: path must be on the local"),
        ("jsonl", '\n["a.png", "x"]', "line 2: expected one JSON object"),
        pytest.param("jsonl", "[" * 100_000, "line 1: expected one JSON object", id="nested"),
        ("jsonl", '{"path": "a.png", "label": null}', "line 1: the label is missing"),
        ("jsonl", '{"path": "a.png", "label": ["x"]}', "line 1: label must be a string"),
    ],
)
def test_read_manifest_names_invalid_line(tmp_path, suffix, content, message):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, content, f"manifest.{suffix}")


def test_read_manifest_reports_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_manifest(tmp_path / "missing.csv")


def test_is_manifest_excludes_directories(tmp_path):
    (tmp_path / "photos.csv").mkdir()
    names = "photos.csv", "a.png", "a.CSV", "a.tsv", "a.jsonl"
    assert [is_manifest(tmp_path / name) for name in names] == [False, False, True, True, True]
