import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sfda_lightning.data import read_data
from tests.data.helpers import get_split_labels, list_samples, read_columns, touch_files

ROWS = [("a/1.png", "ant"), ("a/2.png", "ant"), ("b/é 1.png", "bee")]
CLEAN_CSV = "path,label\n" + "".join(f"{path},{label}\n" for path, label in ROWS)


def read_csv_text(text, **options):
    touch_files(*dict(ROWS))
    Path("labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_data("labels.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN_CSV.replace(",", delimiter) for delimiter in (";", "\t", " , ")),
        CLEAN_CSV.replace("/", "\\"),
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", ",\n,,\n\n"),
        CLEAN_CSV.replace("path,label", '"File Name","CLASS"'),
        CLEAN_CSV.replace("path,label", "photo,insect"),
        CLEAN_CSV.replace("label\n", "label\n(name),(text)\n"),
        CLEAN_CSV.replace(".png", ""),
        CLEAN_CSV.replace("a/", "").replace("b/", ""),
        CLEAN_CSV.replace("2.png,ant", "2.png,ant|"),
        CLEAN_CSV.replace(".png", ".PNG"),
        CLEAN_CSV.replace("a/", "C:/elsewhere/a/").replace("b/", "/elsewhere/b/"),
        CLEAN_CSV.partition("\n")[2],
        CLEAN_CSV + "Total,3\n",
        CLEAN_CSV.replace("b/", "Path,Label\nb/"),
        CLEAN_CSV.replace("path,label", "photo,insect,Remarks").replace("bee", "bee,blurred"),
        "\ufeff" + CLEAN_CSV,
        "Survey, spring\n\n" + CLEAN_CSV,
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        ",path,label\n"
        + "".join(f"{2 - row},{path},{label}\n" for row, (path, label) in enumerate(ROWS)),
    ],
)
def test_read_csv_variants(text):
    assert list_samples(read_csv_text(text).train) == ROWS


def test_read_parquet_jsonl_xlsx():
    touch_files(*dict(ROWS))
    frame = pd.DataFrame(ROWS, columns=["file", "label"]).assign(tags=[["x"], ["x", "y"], []])
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    rows_xml = "".join(
        "<row>" + "".join(f'<c t="inlineStr"><is><t>{cell}</t></is></c>' for cell in row) + "</row>"
        for row in [("file", "label"), *ROWS]
    )
    format_link = (
        '<Relationships><Relationship Id="s" Type="{}" Target="{}"/></Relationships>'.format
    )
    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    with zipfile.ZipFile("t.xlsx", "w") as workbook:
        workbook.writestr(
            "_rels/.rels", format_link(f"{namespace}/officeDocument", "xl/workbook.xml")
        )
        workbook.writestr(
            "xl/_rels/workbook.xml.rels", format_link(f"{namespace}/worksheet", "worksheets/1.xml")
        )
        sheets = '<sheets><sheet name="s" r:id="s"/></sheets>'
        workbook.writestr("xl/workbook.xml", f'<workbook xmlns:r="{namespace}">{sheets}</workbook>')
        workbook.writestr(
            "xl/worksheets/1.xml", f"<worksheet><sheetData>{rows_xml}</sheetData></worksheet>"
        )
    frame.to_json("t.json", orient="records")
    frame.set_index("file", drop=False).to_parquet("indexed.parquet")
    for name in ("t.parquet", "indexed.parquet", "t.json", "t.jsonl", "t.xlsx"):
        assert list_samples(read_data(name).train) == ROWS
    for name in ("t.parquet", "t.jsonl"):
        assert read_data(name, label="tags").train.targets.tolist() == [[1, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN_CSV.encode("utf-16"), "UTF-8"),
        ("path,label\n", "no rows"),
        ("path,x,y\na/1.png,1,0\npath,y,x\na/2.png,1,0\n", "line 3.*second header"),
        (CLEAN_CSV + "label,path\nant,a/1.png\n", "line 5.*second header"),
        (CLEAN_CSV + 'c.png,"ant\nd.png,ant\n', "never closed"),
        (CLEAN_CSV + "c,d.png,ant\n", "line 5.*quotes"),
        ("path,age,sex\na/1.png,3,m\n", "--label.*path, age, sex"),
        ("picture,kind\nx.png,a\ny.png,b\n", "picture, kind.*--images"),
        ('path,y\na/1.png,0.5\na/2.png,"1,234"\n', "line 3.*decimal mark"),
        ("path;y\na/1.png;0,5\na/2.png;1.234,5\n", "line 3.*thousands"),
        ("left,right,label\na/1.png,a/2.png,x\na/2.png,a/1.png,y\n", "left, right.*--path-column"),
    ],
)
def test_invalid_table_errors(text, message):
    with pytest.raises(ValueError, match=message):
        read_csv_text(text)


@pytest.mark.parametrize("header", ["path,label", ",label", "path,label,"])
def test_unknown_path_column_error(header):
    with pytest.raises(ValueError, match=r"--path-column.*got '-'"):
        read_csv_text(CLEAN_CSV.replace("path,label", header), path_column="-")


def test_image_directory_resolution():
    for directory in ("train_images", "test_images"):
        touch_files(f"{directory}/000.jpg", f"{directory}/001.jpg")
    for name in ("train.csv", "list.csv"):
        Path(name).write_text("image_id,label\n000,1\n001,0\n")
    assert list_samples(read_data("train.csv").train)[0] == ("train_images/000.jpg", "1")
    with pytest.raises(ValueError, match="--images"):
        read_data("list.csv")
    assert read_data("list.csv", images="test_images").train.paths[0] == Path("test_images/000.jpg")


def test_metadata_overrides_directories():
    for split in ("train", "test"):
        touch_files(f"d/{split}/x/1.png", f"d/{split}/y/1.png")
        rows = [{"file_name": "x/1.png", "label": "b"}, {"file_name": "y/1.png", "label": "a"}]
        Path(f"d/{split}/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert get_split_labels(read_data("d")) == {"train": "b a", "test": "b a"}
    Path("d/test/metadata.jsonl").write_text('{"file_name": "x/1.png"}')
    assert read_data("d").left_out == {"d/test/x/1.png": "no label"}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"label": "a,b,a", "is_valid": "False,False,True"}, {"val": "a"}),
        ({"label": "a,b,a", "is_train": "1,1,0"}, {"test": "a"}),
        ({"label": "a,b,a", "Usage": "Training,Training,PublicTest"}, {"test": "a"}),
        ({"label": "a,b,a,b", "set": "train,Train,,test"}, {"test": "b"}),
        ({"label": "a,b,,N/A,?,#REF!"}, {}),
        ({"class_id": "0,1", "class_name": "a,b"}, {}),
        ({"a": "1,0", "b": "0,1"}, {}),
        ({"label": ["['a']", "['b']"]}, {}),
    ],
)
def test_column_inference(columns, expected):
    assert get_split_labels(read_columns(columns)) == {"train": "a b"} | expected


@pytest.mark.parametrize(
    ("columns", "option", "value", "expected"),
    [
        ({"category": "x,x,y", "diagnosis": "a,b,a"}, "label", "diagnosis", "a b a"),
        ({"label": "EU,NA,AS"}, "unlabelled", "", "EU NA AS"),
        ({"label": "0,1.0,-1,1"}, "unlabelled", "-1", "0 1 1"),
        ({"label": "a,b,a", "test": "0,0,1"}, "split_column", "test", "a b"),
        ({"label": "a,b", "split": ",val"}, "split_column", "", "a b"),
        ({"label": "a,a,a,b", "plant_id": "1,1,2,3"}, "group_column", "plant_id", "a a a b"),
        ({"label": "a,b," * 6 + "a|b"}, "task", "classification", "a b " * 6 + "a|b"),
        ({"label": "a,b", "set": "0,1"}, "split_column", "", "a b"),
        ({"label": "0,1,unknown"}, "unlabelled", "unknown", "0 1"),
        ({"label": "a,b,a b"}, "task", "classification", "a b a b"),
    ],
)
def test_ambiguous_column_errors(columns, option, value, expected):
    with pytest.raises(ValueError, match=f"--{option.replace('_', '-')}"):
        read_columns(columns)
    assert get_split_labels(read_columns(columns, **{option: value}))["train"] == expected


@pytest.mark.parametrize("two_tags", ["x|y", "y; x", "x,y", "['x', 'y']", "['x' 'y']", "x y"])
def test_tag_separators(two_tags):
    task = "multilabel" if two_tags == "x y" else None
    dataset = read_columns({"label": ["x", "y", two_tags, two_tags]}, task=task).train
    assert dataset.classes == ("x", "y")
    assert dataset.targets.tolist() == [[1, 0], [0, 1], [1, 1], [1, 1]]


def test_multilabel_repeated_rows():
    text = CLEAN_CSV + "a/1.png,bee\nb/é 1.png,ant\n"
    with pytest.raises(ValueError, match="--task multilabel"):
        read_csv_text(text)
    assert read_csv_text(text, task="multilabel").train.targets.tolist() == [[1, 1], [1, 0], [1, 1]]


def test_one_hot_zero_row_error():
    with pytest.raises(ValueError, match=r"line 12.*--task multilabel"):
        read_columns({"a": "1,0," * 5 + "0", "b": "0,1," * 5 + "0"})


def test_decimal_commas():
    dataset = read_columns({"size": ["0,5", "12"]}, ";").train
    assert (dataset.task, dataset.targets.tolist()) == ("regression", [[0.5], [12]])


def test_multiple_group_columns():
    splits = read_columns({"dx": "a,b,a,b,a", "lesion_id": "1,1.0,2,,", "Patient": "p,q,Q,,"})
    _, group_sizes = splits.train.groups.unique(return_counts=True)
    assert sorted(group_sizes.tolist()) == [1, 1, 3]
    assert splits.columns == {"path": "path", "label": "dx", "group": "lesion_id,Patient"}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text("aé汗\"',.0", max_size=6).map("x{}".format), min_size=2, max_size=8),
    st.sampled_from(",;\t"),
)
def test_label_round_trip(names, delimiter):
    dataset = read_columns({"label": names}, delimiter, task="classification").train
    assert [label for _, label in list_samples(dataset)] == names


def test_group_and_split_column_validation():
    classes = "a,b,a,b,a,b"
    patients = "p,p,q,q,r,r"
    with pytest.raises(ValueError, match="are not nested"):
        read_columns({"label": classes, "patient_id": patients, "lesion_id": "1,2,1,2,1,2"})
    with pytest.raises(ValueError, match="--split-column train_test"):
        read_columns({"label": classes, "train_test": "0,0,0,0,1,1"})
    splits = read_columns({"label": classes, "StudyInstanceUID": patients})
    assert splits.train.groups.tolist() == [0, 0, 1, 1, 2, 2]
