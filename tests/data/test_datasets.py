import subprocess
import sys

import datasets
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from elastic import TaskError
from elastic.data.datasets import as_indexable, is_iterable

HUGGING_FACE = datasets.Dataset.from_dict({"n": list(range(2000))})


class Stream(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        yield 0


@pytest.mark.parametrize("dataset", [[1], range(3), {0: "a"}, TensorDataset(torch.ones(2))])
def test_what_has_indices_is_taken_as_it_is(dataset):
    assert as_indexable(dataset, "dataset") is dataset


@pytest.mark.parametrize(
    ("dataset", "advice"),
    [
        (None, "`return` missing"),
        ({1, 2}, "no fixed order"),
        (Stream, "an instance"),
        (DataLoader([1]), r"its \.dataset"),
        (datasets.DatasetDict(train=HUGGING_FACE), "one split"),
        (datasets.IterableDatasetDict(train=HUGGING_FACE.to_iterable_dataset()), "one split"),
        (pd.DataFrame({"a": [1]}), "to_dict"),
        (pa.table({"a": [1]}), "to_pylist"),
        ("data.csv", "read_table"),
        ({"train": [1]}, "not sample indices"),
        (object(), "no __len__ and no __getitem__"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_rest_is_refused_with_what_to_use(dataset, advice):
    with pytest.raises(TaskError, match=rf"Task\.eval_dataset\(\) returned .*{advice}"):
        as_indexable(dataset, "eval_dataset")
    assert not is_iterable(dataset)


def test_what_can_only_be_read_in_order_is_an_iterable():
    iterables = [Stream(), iter([1]), lambda: [1], HUGGING_FACE.to_iterable_dataset()]
    assert all(map(is_iterable, iterables))
    assert not any(map(is_iterable, [[1], HUGGING_FACE, torch.ones(2)]))


def test_a_hugging_face_fingerprint_follows_the_order_not_the_files(tmp_path):
    def fingerprint(dataset):
        return as_indexable(dataset, "dataset").elastic_fingerprint

    HUGGING_FACE.save_to_disk(tmp_path, num_shards=3)
    elsewhere = datasets.load_from_disk(tmp_path).with_format("torch")
    assert fingerprint(elsewhere) == fingerprint(HUGGING_FACE)
    assert fingerprint(elsewhere.shuffle(seed=1)) == fingerprint(HUGGING_FACE.shuffle(seed=1))
    assert fingerprint(elsewhere.shuffle(seed=1)) != fingerprint(elsewhere.shuffle(seed=2))
    assert as_indexable(elsewhere, "dataset").__getitems__([5])[0]["n"].tolist() == 5
    assert len(as_indexable(HUGGING_FACE.select([]), "dataset")) == 0


def test_no_library_is_imported_to_look_at_a_list():
    code = (
        "import sys; from elastic.data.datasets import as_indexable; as_indexable([1], 'dataset');"
        "print({'datasets', 'ray', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
