import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qrun.errors import InputError
from qrun.tensor_io.labels import read_labels
from qrun.tensor_io.read import read_tensor

TABLE = np.array([[0.5, -1.25, 1234.5], [2, 0.001, -7.5]], np.float32)


@pytest.fixture
def read_csv(tmp_path):
    def read_text(content, shape=("N", 3), dtype=np.float32):
        path = tmp_path / "x.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_tensor(path, np.dtype(dtype), shape)

    return read_text


@pytest.mark.parametrize("shape", [(2, 3), ("N", 3), (1, 2, 3)])
@pytest.mark.parametrize(
    "content",
    [
        "0.5,-1.25,1234.5\n2,0.001,-7.5",
        "\ufeff0.5, -1.25, 1234.5,\r\n\r\n,,\r\n2, 1E-3, -7.5,\r\n",
        "0.5\t-1.25\t1234.5\r2\t.001\t-7.5\r".encode("utf-16"),
        "  0.5  \u22121.25  1234.5  # first\n  +2.  0.001  -7.5\n",
        "0.5,-1.25,1234.5,2,0.001,-7.5",
        "cat,0.5,-1.25,1234.5,2,0.001,-7.5",
        "0.5\n-1.25\n1234.5\n\n2\n0.001\n-7.5\n",
        "[[0.5, -1.25, 1234.5],\n [2, 0.001, -7.5]]",
        "sep=;\n0,5;-1,25;1234,5\n2;0,001;-7,5\n",
        "0,5;-1,25;1.234,5\n2;0,001;-7,5\n",
        "0,5 -1,25 1234,5\n2 0,001 -7,5\n",
        "0,5\n-1,25\n1234,5\n2\n0,001\n-7,5\n",
        '"0,5","-1,25","1234,5"\n"2","0,001","-7,5"\n',
        '0.5,-1.25,"1,234.5"\n2,0.001,-7.5\n',
        "Messung 12, Größe;;\n;;\nx1;x2;x3\n0,5;-1,25;1234,5\n2;0,001;-7,5\n".encode("cp1252"),
        "Run 7\n0.5 -1.25 1234.5\n2 0.001 -7.5\n",
        ",0,1,2\n0,0.5,-1.25,1234.5\n1,2.0,0.001,-7.5\n",
        "id,a,b,c\n1,0.5,-1.25,1234.5\n2,2.0,0.001,-7.5\n",
        "name,a,b,c\ncat,0.5,-1.25,1234.5\ndog,2,0.001,-7.5\n",
        ",0.5,-1.25,1234.5\n,2,0.001,-7.5\n",
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(read_csv, content, shape):
    assert_array_equal(read_csv(content, shape), TABLE.reshape(*shape[:-2], 2, 3), strict=True)


@pytest.mark.parametrize(
    ("content", "shape", "cause"),
    [
        ("1,,3\n4,5,6", ("N", 3), "line 1, column 2: the field is empty"),
        ("1,abc,3\n4,5,6", ("N", 3), "line 1, column 2: 'abc' is not a number"),
        ("NA,2,3\n4,5,6", ("N", 3), "line 1, column 1: 'NA'"),
        ("1,2,3\n#N/A,5,6", ("N", 3), "line 2, column 1: '#N/A'"),
        ("<0.5\n1.5\n2.5", ("N",), "line 1, column 1: '<0.5'"),
        ("1,2,3\n4,5\n6,7,8,9", ("N", 3), "line 2 has 2 values"),
        ("1,234;2,500;3", ("N", 3), "'1,234' is ambiguous"),
        ("1.5;2,5;3", ("N", 3), "line 1: '2,5' does not fit"),
        ("1,5\n2,5\n", None, "line 1: '1,5' is ambiguous"),
        ("0,1,2\n0.5,1.5,2.5", ("N", 3), "line 1: '0,1,2' is ambiguous"),
        ("7,2\n3,4.5\n5,6", (2, 3), "3 rows of 2 values"),
        ("9,2,3,4\n5,6,7,8\n9,1,2,3", ("N", 3), "3 rows of 4 values"),
        ("1,2,3,4", (1, 3), r"4 values, but the shape \[1, 3\] takes 3"),
        ("1,2,3,4", (1, "H", "W"), "several dynamic dimensions"),
        ("a,b,c\n", ("N", 3), "no numbers"),
    ],
)
def test_an_ambiguous_or_invalid_table_is_rejected_with_the_cause(read_csv, content, shape, cause):
    with pytest.raises(InputError, match=cause):
        read_csv(content, shape)


def test_the_shape_and_dtype_resolve_ambiguous_text(read_csv):
    assert read_csv("1,5\n2,5\n", (2,)).tolist() == [1.5, 2.5]
    assert read_csv("1,5\n2,5\n", (2, 2)).tolist() == [[1, 5], [2, 5]]
    assert read_csv("1,5\n2,5\n", ("N", "M"), np.int64).tolist() == [[1, 5], [2, 5]]
    assert read_csv("0,1,2\n0.5,1.5,2.5", (1, 3)).tolist() == [[0.5, 1.5, 2.5]]
    assert read_csv("0,1,2\n3,4,5", (2, 3)).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert read_csv("1 2 3 4\n5 6", (2, 3)).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert read_csv("101 7592 102", ("batch", "seq"), np.int64).shape == (1, 3)


def test_numbers_are_cast_only_if_the_dtype_can_represent_them(read_csv):
    assert_array_equal(read_csv("2.55e2 0x10 true", (3,), np.uint8), np.uint8([255, 16, 1]), strict=True)
    assert read_csv(str(2**63 - 1), (1,), np.int64).item() == 2**63 - 1
    assert np.signbit(read_csv("-0", (1,)))
    assert read_csv("256", (1,), np.uint8).tolist() == [256]
    assert read_csv("1.5", (1,), np.uint8).tolist() == [1.5]
    assert read_csv("1e39", (1,)).dtype == np.float64


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcat\r\nhen, chicken\r\n\r\n"),
        ("a.txt", "0: cat\n1: hen, chicken\n"),
        ("a.txt", "{0: 'cat',\n 1: 'hen, chicken'}"),
        ("a.csv", 'index,name\n1,"hen, chicken"\n0,cat\n'),
        ("a.json", '["cat", "hen, chicken"]'),
        ("a.json", '{"0": ["n01", "cat"], "1": ["n02", "hen, chicken"]}'),
        ("a.json", '{"id2label": {"0": "cat", "1": "hen, chicken"}, "model_type": "vit"}'),
    ],
)
def test_label_file_formats_are_equivalent(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_labels(tmp_path / name) == {0: "cat", 1: "hen, chicken"}


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize(
    ("content", "shape", "cause"),
    [
        ("0,1,2\n7,8,9\n4,5,6\n", ("N", 3), "line 1: '0,1,2' is ambiguous: column numbers"),
        ("0,1,2\n7,8,9\n4,5,6\n", ("N", "M"), "line 1: '0,1,2' is ambiguous: column numbers"),
        ("0\n7\n8\n", ("N",), "line 1: '0' is ambiguous: column numbers"),
        ("name,0,1\ncat,7,8\ndog,4,5\n", ("N", 2), "line 1: 'name,0,1' is ambiguous"),
        ("0,7,8\n1,4,5\n", ("N", "M"), "line 1: .* first column may be an index"),
        ("sample,a,b\n1,7,8\n2,4,5\n", ("N", "M"), "line 2: .* first column may be an index"),
        ("Unnamed: 0,a,b\n17,7,8\n3,4,5\n", ("N", "M"), "line 2: .* first column may be an index"),
        ("[[7 8 ... 9]\n [4 5 ... 6]]\n", ("N", "M"), r"line 1, column 3: '\.\.\.' is not a number"),
        ("7;2 023;8\n4;2 024;5\n", ("N", "M"), "line 1, column 2: '2 023' is not a number"),
        ("7;2\xa0023;8\n4;2\xa0024;5\n", ("N", "M"), "line 1, column 2: .* is not a number"),
        ("2 023\n2 024\n", ("N", "M"), "line 1: '2 023' may be one number or two"),
        ("7;12 kg;8\n4;13 kg;5\n", ("N", "M"), "line 1, column 2: '12 kg' is not a number"),
        ("7;tensor(1);8\n4;tensor(2);5\n", ("N", "M"), "line 1, column 2: 'tensor.1.' is not a number"),
        ("7,--,8\n4,--,5\n", ("N", "M"), "line 1, column 2: '--' is not a number"),
        ('7\n""\n8\n', ("N",), "line 2, column 1: the field is empty"),
        (",2020,2021\ncat,7,8\n", ("N", 2), "line 1, column 1: the field is empty"),
        ("about 7.5\n8\n9\n", ("N",), "line 1, column 1: 'about' is not a number"),
        ("cat,7,8,9\ndog,4,5\n", ("N", "M"), "line 2 has 2 values, but line 1 has 3"),
        ("[[7, 8], [4, 5]]", ("N", "M"), "line 1: its 2 bracketed rows are on 1 lines"),
        ("[[7 8\n 9 3]\n [4 5\n 6 2]]", ("N", "M"), "line 1: its 2 bracketed rows are on 4 lines"),
    ],
)
def test_dynamic_dimensions_do_not_hide_misread_text(read_csv, content, shape, cause, dtype):
    with pytest.raises(InputError, match=cause):
        read_csv(content, shape, dtype)


@pytest.mark.parametrize("shape", [(2, 2), ("N", 2), ("N", "M")])
@pytest.mark.parametrize(
    "content",
    [
        ",0,1\n0,7,8\n1,4,5\n",
        ",a,b\n0,7,8\n1,4,5\n",
        ",a,b\n17,7,8\n3,4,5\n",
        ",0,1\ncat,7,8\ndog,4,5\n",
        '"","V1","V2"\n"1",7,8\n"2",4,5\n',
        "2024 results\n| a | b |\n|---|---|\n| 7 | 8 |\n| 4 | 5 |\n",
    ],
)
def test_header_and_index_are_skipped_for_any_shape(read_csv, content, shape):
    assert read_csv(content, shape).tolist() == [[7, 8], [4, 5]]


def test_numeric_header_is_skipped_if_only_the_remaining_rows_fit(read_csv):
    assert read_csv("0,1,2\n7,8,9\n", (1, 3)).tolist() == [[7, 8, 9]]
    assert read_csv("1,2,3\n7,8,9\n", (1, 3)).tolist() == [[7, 8, 9]]
    assert read_csv("1,2,3\n7,8,9\n").tolist() == [[1, 2, 3], [7, 8, 9]]
    assert read_csv("+0,1,2\n7,8,9\n").tolist() == [[0, 1, 2], [7, 8, 9]]


def test_every_line_of_a_string_input_is_a_value(read_csv):
    assert read_csv("\na\r\n\r\nb\x0cc\u2028d\n", ("N",), object).tolist() == ["", "a", "", "b\x0cc\u2028d"]


@pytest.mark.parametrize(
    "content",
    [
        '"2","hen"\n"0","cat"\n"1","big dog"\n',
        "hen,2\ncat,0\nbig dog,1\n",
        'name;index\n"hen";"2"\n"cat";"0"\n"big dog";"1"\n',
        "2.0,hen\n0.0,cat\n1.0,big dog\n",
        "hen,2E+00\ncat,0E+00\nbig dog,1E+00\n",
        "hen 2\ncat 0\nbig dog 1\n",
        "{'hen': 2,\n 'cat': 0,\n 'big dog': 1}",
        "3: hen\n1: cat\n2: big dog\n",
        "3. hen\n1. cat\n2. big dog\n",
        "hen\t3\ncat\t1\nbig dog\t2\n",
        "n03,2,hen\nn01,0,cat\nn02,1,big dog\n",
        "Classes\n\nindex,name\n2,hen\n0,cat\n1,big dog\n",
    ],
)
def test_unsorted_labels_follow_their_indices(tmp_path, content):
    (tmp_path / "labels.txt").write_text(content)
    assert read_labels(tmp_path / "labels.txt") == {0: "cat", 1: "big dog", 2: "hen"}


@pytest.mark.parametrize(
    "names", [["30 mph", "20 mph"], ["Boeing 747", "Airbus 320"], ["class 0", "class 1"], ["7", "3"]]
)
def test_numbers_within_label_names_are_not_indices(tmp_path, names):
    (tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels.txt") == dict(enumerate(names))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "1,dog\n0,cat\n1,hen\n", "line 3: '1,hen' has a repeated"),
        ("a.txt", "1,dog\n0,cat\nhen\n", "line 3: 'hen' has no class index"),
        ("a.txt", "12,dog\n11,cat\n", "line 1: '12,dog' has a repeated or invalid index"),
        ("a.json", '[{"id": 1, "name": "dog"}, {"id": 0, "name": "cat"}]', "not a table of labels"),
        ("a.txt", "hen,n/a\ncat,1\ndog,2\nfox,4\n", "line 2: 'cat,1' has a repeated or invalid index"),
        ("a.json", '["cat", null]', "not a table of labels"),
        ("a.json", '[[1, "dog"], [0, "cat"]]', "not a table of labels"),
        ("a.json", '{"0": "cat", "1": "dog", "0": "hen"}', "the key '0' 2 times"),
    ],
)
def test_labels_with_invalid_indices_are_rejected(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_labels(tmp_path / name)
