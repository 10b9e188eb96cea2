"""The Hub is stood in for by a local folder, which the real `datasets` library streams."""

from importlib.metadata import requires

import datasets
import pyarrow
import pytest
from picture_files import number_of, numbered

from bitlathe.core.calibration.samples import draw_samples
from bitlathe.core.errors import Refused
from bitlathe.core.settings import Sampling

TEXTS = [f"Row number {number}" for number in range(30)]
CHAT = [{"role": "user", "content": "Hello?"}]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def rows():
    return datasets.Dataset.from_dict({"number": range(30), "text": TEXTS})


@pytest.fixture
def hub(monkeypatch, tmp_path, rows):
    rows.to_parquet(tmp_path / "hub/train.parquet")
    rows.select([7]).to_parquet(tmp_path / "hub/validation.parquet")
    load, asked = datasets.load_dataset, []

    def load_locally(repository, config, **options):
        asked.append((repository, config, options))
        return load(str(tmp_path / "hub"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    return asked


def test_parquet_feather_and_zstandard(read, rows, tmp_path):
    rows.to_parquet(tmp_path / "a.parquet")
    rows.to_pandas().to_feather(tmp_path / "a.feather")
    rows.to_json(tmp_path / "a.jsonl")
    with pyarrow.CompressedOutputStream(str(tmp_path / "a.jsonl.zst"), "zstd") as out:
        out.write((tmp_path / "a.jsonl").read_bytes())
    for name in ("a.parquet", "a.feather", "a.jsonl.zst"):
        assert read(tmp_path / name) == TEXTS


def test_saved_data_sets_give_their_training_split(read, rows, tmp_path):
    rows.save_to_disk(tmp_path / "one", num_shards=3)
    chats = datasets.Dataset.from_dict({"messages": [CHAT]})
    datasets.DatasetDict(test=rows, train=chats).save_to_disk(tmp_path / "splits")
    assert read(tmp_path / "one") == TEXTS
    assert read(tmp_path / "splits") == ["[user]Hello?</s>"]


def test_hub_names_and_presets_are_streamed(read, hub):
    assert read("owner/name") == read("wikitext") == TEXTS
    assert read("owner/name::validation") == [TEXTS[7]]
    assert [asked[:2] for asked in hub[:2]] == [("owner/name", None), ("Salesforce/wikitext", "wikitext-2-raw-v1")]
    assert all(options["streaming"] for *_, options in hub)
    with pytest.raises(Refused, match=r"no split 'tset'.*train, validation"):
        read("owner/name::tset")


def test_only_the_beginning_of_a_hub_data_set_is_read(draw, hub, monkeypatch):
    monkeypatch.setattr("bitlathe.core.calibration.data_source.HUB_ROWS", 20)
    assert draw("owner/name", samples=1).rows_read == 20


def test_no_network_gets_a_message(draw):
    with pytest.raises(Refused, match=r"owner/name is not a file or folder here.*give a local file"):
        draw("owner/name")


def test_a_hub_data_set_in_zstandard_is_read_with_the_declared_packages(read, rows, hub, tmp_path):
    """As the preset pileval is stored."""
    rows.to_json(tmp_path / "rows.jsonl")
    for path in (tmp_path / "hub").iterdir():
        path.unlink()
    with pyarrow.CompressedOutputStream(str(tmp_path / "hub/val.jsonl.zst"), "zstd") as out:
        out.write((tmp_path / "rows.jsonl").read_bytes())
    assert read("pileval") == TEXTS
    assert any(each.startswith("zstandard") and "extra" not in each for each in requires("bitlathe"))


def test_an_image_column_is_streamed_without_being_decoded(hub, tokenizer, tmp_path):
    cells = [{"bytes": numbered(number), "path": None} for number in range(3)]
    pictured = datasets.Dataset.from_dict({"image": cells, "text": TEXTS[:3]}).cast_column("image", datasets.Image())
    for split in ("train", "validation"):
        pictured.to_parquet(tmp_path / f"hub/{split}.parquet")
    drawn = draw_samples(Sampling(calibration=("owner/name",), shuffle=False), tokenizer, pictures=True)
    assert [number_of(chat.pictures[0]) for chat in drawn.with_pictures] == [0, 1, 2]
