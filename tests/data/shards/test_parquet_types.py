"""The values of Parquet columns, which must not depend on what a process has imported."""

import pickle
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import DataError
from elastic.data.shards import Shards

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
FLAT = pa.array(list(IMAGES.reshape(4, 6)), pa.large_list(pa.uint8()))


def marked(storage, name, metadata):
    marks = {"ARROW:extension:name": name, "ARROW:extension:metadata": metadata}
    return pa.field("x", storage.type, metadata=marks)


def save(folder, field, column):
    table = pa.table([column, ["p" * 999] * len(column)], pa.schema([field, ("p", pa.string())]))
    pq.write_table(table, folder / "0.parquet", row_group_size=3)
    return Shards(folder)


def assert_arrays(values, expected):
    for value, each in zip(values, expected, strict=True):
        np.testing.assert_array_equal(value, each, strict=True)
        assert value.flags.writeable


@pytest.mark.parametrize("name", ["ray.data.arrow_tensor", "ray.data.arrow_tensor_v2"])
def test_rays_tensors_are_arrays_that_do_not_hold_their_block(folder, name):
    shards = save(folder, marked(FLAT, name, "[2, 3]"), FLAT)
    assert_arrays([row["x"] for row in shards], IMAGES)


def test_tensors_of_many_shapes_inside_other_values(folder):
    images = [IMAGES[0], IMAGES[1:3, :1, 0]]
    storage = pa.array([{"data": each.ravel(), "shape": each.shape} for each in images] + [None])
    field = marked(storage, "ray.data.arrow_variable_shaped_tensor", "2")
    structs = pa.StructArray.from_arrays([storage], fields=[field])
    lists = pa.ListArray.from_arrays([0, 3], structs)
    *found, last = save(folder, pa.field("all", lists.type), lists)[0]["all"]
    assert_arrays([each["x"] for each in found], images)
    assert last == {"x": None}


@pytest.mark.parametrize("images", [IMAGES, IMAGES.reshape(4, 3, 2).transpose(0, 2, 1)])
def test_arrows_tensors_are_arrays(folder, images):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    assert_arrays([row["x"] for row in save(folder, pa.field("x", column.type), column)], images)


def test_a_type_that_this_process_has_registered_is_not_asked(folder):
    class Own(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            raise AssertionError

    column = pa.array([1, 2])
    shards = save(folder, marked(column, "own", ""), column)
    pa.register_extension_type(Own(pa.int64(), "own"))
    try:
        assert shards[1]["x"] == 2
    finally:
        pa.unregister_extension_type("own")


def test_a_uuid_is_one(folder):
    column = pa.array([uuid.UUID(int=7).bytes], pa.uuid())
    assert save(folder, pa.field("x", column.type), column)[0]["x"] == uuid.UUID(int=7)


@pytest.mark.parametrize("name", ["ray.data.arrow_pickled_object", "ray.data.arrow_tensor_v2"])
def test_nothing_is_unpickled(folder, name):
    with pytest.raises(DataError, match=r"0\.parquet: the column 'x' .*pickle"):
        len(save(folder, marked(FLAT, name, pickle.dumps((2, 3))), FLAT))
    assert len(Shards(folder, ["p"])) == 4


@pytest.mark.slow
def test_tensors_as_ray_data_makes_them(folder):
    from ray.data.extensions import ArrowTensorArray

    ragged = [IMAGES[0], IMAGES[1, :1], IMAGES[2], IMAGES[3]]
    arrays = {"a": IMAGES, "b": IMAGES > 4, "c": IMAGES.astype("U2"), "d": ragged}
    table = pa.table({name: ArrowTensorArray.from_numpy(each) for name, each in arrays.items()})
    pq.write_table(table, folder / "0.parquet")
    for name, expected in arrays.items():
        assert_arrays([row[name] for row in Shards(folder)], expected)


@pytest.mark.parametrize("is_nested", [False, True])
def test_row_groups_with_their_own_categories(folder, is_nested):
    kind = pa.dictionary(pa.int8(), pa.string())
    schema = pa.schema({"c": pa.list_(kind) if is_nested else kind})
    rows = [{"c": [str(n)] if is_nested else str(n)} for n in range(400)]
    with pq.ParquetWriter(folder / "0.parquet", schema) as writer:
        for at in range(0, 400, 100):
            writer.write_table(pa.Table.from_pylist(rows[at : at + 100], schema))
    assert list(Shards(folder)) == rows


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([1], ["1"], "'x' holds string, but in .*1.parquet integer"),
        ([{"y": [1]}], [{"y": [0.5]}], r"'x'\['y'\]\[\] holds float"),
        ([1], pa.array([1], pa.uint8()), ""),
        (["a"], pa.array(["a"], pa.large_string()).dictionary_encode(), ""),
        ([[]], pa.array([[1]], pa.list_(pa.int8(), 1)), ""),
    ],
)
def test_files_must_agree_on_what_a_column_holds(folder, first, second, message):
    for number, column in enumerate([[None], first, second]):
        pq.write_table(pa.table({"x": column}), folder / f"{number}.parquet")
    if message:
        with pytest.raises(DataError, match=f"2.parquet: the column {message}"):
            len(Shards(folder))
    else:
        assert len(list(Shards(folder))) == 3


def test_a_column_that_is_a_folder_is_explained(folder):
    pq.write_to_dataset(pa.table({"id": [1], "label": ["a"]}), folder, partition_cols=["label"])
    with pytest.raises(DataError, match=r"no column 'label'.* the folder label=a"):
        len(Shards(folder, ["label"]))
