"""Parquet files that hold pictures, on disk and on the Hub."""

import io
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys
from on_disk import (
    IMAGE,
    IMAGES,
    LABELS,
    assert_reads_as_the_tensors,
    read,
)

import epsball as eb
from epsball.core.preprocessing import Preprocessing
from epsball.data.decoding import to_picture


def test_parquet_is_read_in_any_order_across_files(tmp_path):
    images = toys.pictures(700, (3, 4, 4))
    for part, rows in enumerate(torch.arange(700).split(400)):
        cells = []
        for row in rows:
            buffer = io.BytesIO()
            to_picture(images[row]).save(buffer, "png")
            cells.append({"bytes": buffer.getvalue(), "path": None})
        table = pa.table({"img": cells, "label": (rows % 10).tolist()})
        pq.write_table(table, tmp_path / f"test-{part}.parquet", row_group_size=150)
    data = eb.dataset(tmp_path)
    for rows in ([699, 0, 399, 400], [150, 149], [650], [3], list(range(700))):
        assert torch.equal(data.source.read(rows, Preprocessing()) / 255, images[rows])
    assert data.subset(skip=398, limit=4).tensors()[1].tolist() == [8, 9, 0, 1]


def test_parquet_with_other_headers_and_a_split_column(tmp_path):
    to_picture(IMAGE).save(buffer := io.BytesIO(), "png")
    columns = {"image": [buffer.getvalue()] * 3, "breed": ["pug", None, "collie"], "split": ["train", "test", "val"]}
    pq.write_table(pa.table(columns), tmp_path / "all.parquet")
    assert read(tmp_path / "all.parquet") == {"2": "collie"}
    assert read(tmp_path, training=True) == {"0": "pug"}


@pytest.mark.parametrize(
    ("test_labels", "fetched"), [(LABELS.tolist(), "test-0.parquet"), ([-1] * 7, "validation-0.parquet")]
)
def test_a_hub_data_set_brings_only_the_split_in_use(tmp_path, monkeypatch, test_labels, fetched):
    hub, cache, cells = tmp_path / "hub", tmp_path / "cache", []
    for image in IMAGES:
        to_picture(image).save(buffer := io.BytesIO(), "png")
        cells.append({"bytes": buffer.getvalue()})
    hub.mkdir()
    cache.mkdir()
    for split, labels in (("train", LABELS.tolist()), ("validation", LABELS.tolist()), ("test", test_labels)):
        pq.write_table(pa.table({"image": cells, "label": labels}), hub / f"{split}-0.parquet")

    def snapshot(name, repo_type, allow_patterns):
        assert (name, repo_type) == ("someone/pictures", "dataset")
        for file in hub.glob(allow_patterns):
            shutil.copy(file, cache)
        return cache

    class Remote:
        def glob(self, pattern):
            return [f"datasets/someone/pictures/{file.name}" for file in hub.iterdir()]

        def open(self, path, mode, block_size):
            return (hub / path.rpartition("/")[2]).open(mode)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr("huggingface_hub.HfFileSystem", Remote)
    assert_reads_as_the_tensors("someone/pictures")
    assert [file.name for file in cache.iterdir()] == [fetched]
    assert len(eb.dataset("someone/pictures", training=True).test()) == 7
    assert sorted(file.name for file in cache.iterdir()) == sorted([fetched, "train-0.parquet"])
    monkeypatch.delattr(Remote, "glob")  # the Hub's listing fails
    assert_reads_as_the_tensors("someone/pictures")
