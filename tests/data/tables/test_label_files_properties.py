"""A label table gives each image the label that was written for it."""

import csv
import io

import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from properties import jumble, seeded, value_or_refusal

import epsball as eb

FILES = ("a.png", "1.png", "b, c.png", "d;e.png")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    for name, image in zip(FILES, toys.pictures(len(FILES)), strict=True):
        toys.save(image, folder / name)
    return folder


@seeded
@given(
    files=st.permutations(FILES),
    numbers=st.lists(st.integers(0, 9), min_size=len(FILES), max_size=len(FILES)),
    header=st.sampled_from([("file", "label"), ("Image", "Class"), ("filename", "class_id")]),
    columns=st.sampled_from([(0, 1), (1, 0)]),
    delimiter=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_table_from_any_csv_writer_is_read_back(
    folder, files, numbers, header, columns, delimiter, line_end, encoding
):
    labels = dict(zip(files, numbers, strict=True))
    text = io.StringIO()
    rows = ([row[column] for column in columns] for row in (header, *labels.items()))
    csv.writer(text, delimiter=delimiter, lineterminator=line_end).writerows(rows)
    (folder / "labels.csv").write_bytes(text.getvalue().encode(encoding))
    data = eb.dataset(folder, label_base=0)
    assert dict(zip((data.names[row] for row in data.rows), data.tensors()[1].tolist(), strict=True)) == labels


@seeded
@given(
    st.sampled_from(["", "file,label\n", "\ufeffID;Class;Target\r\n"]),
    st.binary() | jumble("a.png", "a", "a,0\n", "..", *',;\t\n\r"\\\0', most=12).map(str.encode),
)
def test_no_table_crashes_the_reader_or_names_another_file(folder, header, body):
    (folder / "labels.csv").write_bytes(header.encode() + body)
    data = value_or_refusal(eb.dataset, folder)
    assert data is None or set() < set(data.names) <= set(FILES)
