import numpy as np
import pytest
import torch

from sfda_lightning.data import read_data
from sfda_lightning.data.summary import format_splits_summary
from tests.data.helpers import read_columns, touch_files

MEASUREMENTS = [0.5, 1.25, 2.0, 3.5, 4.75, 1.5, 2.5, 3.25, 4.0, 0.75]


def read_table_labels(labels, **options):
    return read_columns({"label": list(map(str, labels))}, **options)


def read_dataset_labels(labels, **options):
    return read_data([(None, label) for label in labels], **options)


@pytest.fixture(params=[read_table_labels, read_dataset_labels])
def read_labels(request):
    return request.param


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("AA,Aa,aa", "AA,Aa,aa"),
        ("CO,Co,Fe", "CO,Co,Fe"),
        ("AABB,AaBb,aabb", "AABB,AaBb,aabb"),
        ("A,a,b", "A,a,b"),
        ("cat,cat,Cat,CAT,dog", "cat,dog"),
        ("big cat,big cat,Big_Cat,dog", "big cat,dog"),
        ("mel,mel,MEL,nv,nv,NV", "mel,nv"),
        ("No,No,NO,Yes", "No,Yes"),
        ("cat,cat\u200b,np.str_('cat'),b'dog'", "cat,dog"),
        ("2,3,4,5,J,K,Q", "2,3,4,5,J,K,Q"),
        ("green apple,red apple,red pear", "green apple,red apple,red pear"),
        ("1.5T scanner,9mm,12ga", "1.5T scanner,12ga,9mm"),
    ],
)
def test_class_spellings(read_labels, labels, expected):
    assert ",".join(read_labels(labels.split(",") * 3).train.classes) == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Cat", "cat", "dog", "dog"], ("Cat", "dog")),  # each has half of a class's rows
        (["Cat", "cat", "Dog", "dog", "eel"], ("Cat", "Dog", "eel")),
    ],
)
def test_frequent_spellings_merge(labels, expected):
    assert read_table_labels(labels * 6).train.classes == expected


def test_homograph_directories_stay_distinct():
    touch_files(
        *(f"data/{name}/{index}.png" for name in ("Polish", "polish") for index in range(5))
    )
    assert read_data("data").train.classes == ("Polish", "polish")


def test_merged_spellings_are_reported():
    splits = read_table_labels(["cat", "cat", "Cat", "dog"])
    assert "Merged spellings: cat = Cat" in format_splits_summary(splits)


@pytest.mark.parametrize(
    "labels",
    [
        ["nv", "NV", "df"],
        ["1", "01", "2"],
        ["M", "m", "F"],
        ["type A", "type a"],
        ["A"] * 20 + ["a"],
        ["Polish", "polish", "wax"] * 5,
        ["cat", "cat.", "dog"],
        ["cat", "\uff43\uff41\uff54", "dog"],
    ],
)
def test_ambiguous_spelling_error(read_labels, labels):
    with pytest.raises(ValueError, match="one class or two"):
        read_labels(labels)
    assert set(read_labels(labels, task="classification").train.classes) == set(labels)


@pytest.mark.parametrize(
    ("labels", "marker", "task"),
    [
        ([0, 1, 2], "tbd", None),
        ([0, 1], "label", "classification"),
        ([0, 1, 2], "2?", None),
        (["ant", "bee"], "Label", None),
        (["ant", "bee"], "TODO", None),
        (["ant", "bee"], "None", None),
        ([0, 1, 2], 99, None),
        ([0, 1, 2], -100, None),
        (MEASUREMENTS, -999, "regression"),
        (MEASUREMENTS, -1, "regression"),
        (MEASUREMENTS, 9999, None),
        ([value - 3 for value in MEASUREMENTS], -999.9, None),
        ([value - 3 for value in MEASUREMENTS], -32768, None),
    ],
)
def test_ambiguous_marker_error(read_labels, labels, marker, task):
    labels = labels * 4
    with pytest.raises(ValueError, match="--unlabelled=") as error:
        read_labels([*labels, marker], task=task)
    assert repr(str(marker)) in str(error.value)
    splits = read_labels([*labels, marker], task=task, unlabelled=str(marker))
    assert torch.equal(splits.train.targets, read_labels(labels, task=task).train.targets)
    assert len(splits.left_out) == 1


@pytest.mark.parametrize(
    "labels", [list(range(100)), [-1, 1], [-1.0, -0.5, 0.5, 2.0], [3.5, 40.0, 80.0, 99.0]]
)
def test_ordinary_numbers_are_not_markers(read_labels, labels):
    assert len(read_labels(labels).train) == len(labels)


@pytest.mark.parametrize(
    "format_vector",
    [
        str,
        tuple,
        np.array,
        torch.tensor,
        lambda vector: repr(np.array(vector, dtype=np.float32)),
        lambda vector: list(np.array(vector)),
    ],
)
@pytest.mark.parametrize(
    ("vectors", "task"),
    [
        ([[1, 1, 0], [0, 1, 0], [0, 0, 0]], "multilabel"),
        ([[True, True], [False, True]], "multilabel"),
        ([[1] * 60, [0, 1] * 30], "multilabel"),
        ([[0.5, -1.25], [2.0, 3.5]], "regression"),
    ],
)
def test_vector_cells(vectors, task, format_vector):
    dataset = read_table_labels(map(format_vector, vectors)).train
    assert (dataset.task, dataset.targets.tolist()) == (task, vectors)


@pytest.mark.parametrize("separator", [" ", ",", "|"])
def test_one_hot_cells_without_brackets(separator):
    dataset = read_table_labels(separator.join(bits) for bits in ("001", "100", "010")).train
    assert (dataset.classes, dataset.targets.tolist()) == (("0", "1", "2"), [2, 0, 1])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([[0, 2], [1], []], ("0", "1", "2")),
        ([list(np.array(tags)) for tags in (["a", "it's"], ["b, c"], [])], ("a", "b, c", "it's")),
    ],
)
def test_variable_length_lists(read_labels, labels, classes):
    dataset = read_labels(labels).train
    assert dataset.classes == classes
    assert dataset.targets.tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_index_lists_of_equal_length(read_labels):
    dataset = read_labels([[0, 2], [1, 2]], task="multilabel").train
    assert dataset.targets.tolist() == [[1, 0, 1], [0, 1, 1]]


def test_comma_separated_indices_keep_zero():
    dataset = read_table_labels(["2,0", "1"], task="multilabel").train
    assert dataset.targets.tolist() == [[1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["[0, 2]", "[1, 2]"], "indices or a vector"),
        (["[1, 0, 1]", "[0, 1, 1]", "[1, 0]"], "line 4: expected 3 values"),
        (["[0.5, 1]", "[nan, 2]"], "line 3.*'nan'"),
        (["[0 1 ... 0 1]", "[1 1 ... 0 0]"], "abbreviated"),
        (["[[1, 2], [3, 4]]", "[[1, 2]]"], "nested list"),
        (["{'a': 1}", "{'b': 1}"], "dict"),
        (["['a', 'b'", "['a']"], "unclosed"),
        (["['a', None]", "['a']"], "missing item"),
        (["yes", "no", "Y", "0"], "two classes or 4"),
        (["1", "2", "2,0"], "two labels"),
        (["1.5 kg", "2.25 kg"], "units"),
        (["12%", "30%"], "units"),
        (["1.250", "980"], "thousands"),
        (["1,250", "2,500"], "thousands"),
        (["0,1", "1,2", "0,2", "1", "2"], "two labels"),
        (["a b", "b c", "a c"], "one label or several"),
    ],
)
def test_unreadable_cell_errors(cells, message):
    with pytest.raises(ValueError, match=message):
        read_table_labels(cells)


def test_whole_number_quantities_error():
    columns = {"age": list(map(str, range(18, 60))) * 3}
    with pytest.raises(ValueError, match="--task regression"):
        read_columns(columns)
    assert read_columns(columns, task="regression").train.targets[0].item() == 18
    assert len(read_columns({"letter": list(map(str, range(26))) * 3}).train.classes) == 26


def test_unicode_minus_and_full_width_digits():
    dataset = read_table_labels(["−2.5", "－１．５", "3"]).train
    assert dataset.targets.flatten().tolist() == [-2.5, -1.5, 3]


def test_symbol_classes_kept_among_digits():
    labels = [*"0123456789+-="] * 3
    assert set(read_table_labels(labels, unlabelled="").train.classes) == set(labels)


def test_binary_columns_with_different_spellings():
    columns = {"cat": [1, 0, 1, 0], "dog": [0, 1, 1, 0], "outdoor": [True, False, False, True]}
    targets = read_columns(columns, label="cat,dog,outdoor").train.targets
    assert targets.T.tolist() == list(columns.values())
