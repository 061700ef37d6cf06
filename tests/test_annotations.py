import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GOOD_ROW, make_rows, random_labels, write_lines

from twoaspect_jax.data.annotations import HEADER, format_row, read_rows, survey_rows
from twoaspect_jax.data.timeline import Timeline
from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import CHALLENGE


@given(
    seed=st.integers(0, 1000),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n \n"]),
    mark=st.sampled_from(["", "\ufeff"]),
    header=st.sampled_from([[], HEADER.split(","), ["Image", *CHALLENGE.label_names]]),
    delimiter=st.sampled_from([",", " , ", ";", "\t"]),
    habits=st.sets(st.sampled_from(["7.0", "backslash", "unpadded", "quotes", "trailing", "0,5"])),
    title=st.sampled_from(["", "Image labels, 1/2/2027; v1.2", "sep=", "Study\n\nRater: A"]),
    index=st.sampled_from([None, "", "Unnamed: 0"]),
)
def test_files_as_people_save_them(
    tmp_path_factory, seed, newline, mark, header, delimiter, habits, title, index
):
    clean = make_rows(["a 1", "a 1", "é_left", "341"], [9, 10, 2, 7], random_labels(4, seed, 0.3))
    table = [header] if header else []
    for row in np.random.default_rng(seed).permutation(4):
        image, *values = format_row(clean.images[row], clean.labels[row])
        image = image.replace("/000", "/") if "unpadded" in habits else image
        image = image.replace("/", "\\") if "backslash" in habits else image
        values = [str(float(value)) for value in values] if "7.0" in habits else values
        if "0,5" in habits and "," not in delimiter:
            values = [value.replace(".", ",") for value in values]
        table.append(
            [f'"{image}"' if "quotes" in habits else image, *values, *[""] * ("trailing" in habits)]
        )
    if index is not None:
        firsts = [index] * bool(header) + ["0", "1", "2", "3"]
        table = [[first, *fields] for first, fields in zip(firsts, table, strict=True)]
    if title == "sep=" or (title and header):
        table.insert(0, [title, ""])
    path = tmp_path_factory.mktemp("saved") / "rows.txt"
    path.write_bytes((mark + newline.join(delimiter.join(fields) for fields in table)).encode())

    found, wanted = Timeline.of(read_rows(path)).rows, Timeline.of(clean).rows
    assert (
        list(found.keys)
        == list(wanted.keys)
        == ["341/7.jpg", "a 1/9.jpg", "a 1/10.jpg", "é_left/2.jpg"]
    )
    np.testing.assert_array_equal(found.labels, wanted.labels)


@pytest.mark.parametrize(
    "text",
    [
        "v/1.jpg;0,5;-0,25;7,0;1,0" + ";0,0" * 10 + ";1,0",
        f"Labels, second pass\n{HEADER}\n{GOOD_ROW}",
        f"sep=;\n{GOOD_ROW.replace(',', ';')}",
        f",{HEADER}\n0,{GOOD_ROW}",
        f"{',' * 11}{HEADER}\n{GOOD_ROW}",  # pandas takes what five names leave over for an index
        f",{','.join(map(str, range(16)))}\n0,{GOOD_ROW}",
    ],
)
def test_files_from_spreadsheets_and_pandas(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    rows = read_rows(tmp_path / "rows.csv")
    assert [format_row(*row) for row in zip(rows.images, rows.labels, strict=True)] == [
        GOOD_ROW.split(",")
    ]


def test_without_a_header_a_bad_first_line_is_no_title(tmp_path):
    (tmp_path / "list.txt").write_text("v1.jpg\nv/2.jpg\n")
    with pytest.raises(UserError, match=r"line 1: 'v1\.jpg' is not an image name"):
        read_rows(tmp_path / "list.txt", "list")


@given(st.text(max_size=200))
def test_any_text_gives_rows_or_a_message(tmp_path_factory, text):
    path = write_lines(tmp_path_factory.mktemp("any") / "rows.txt", GOOD_ROW, text)
    rows, problems = survey_rows(path)
    assert rows.images[0] == "v/1.jpg"
    assert all(problem.startswith(f"{path}, line ") for problem in problems)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0.5", "nan", "valence is 'nan'"),
        ("0.5", "3", "valence is '3'; use a number from -1 to 1"),
        ("-0.25", "", "arousal is ''"),
        (",7,", ",8,", "expression is '8'"),
        (",7,", ",6.5,", "expression is '6.5'"),
        (",7,1,", ",7,0.5,", "AU1 is '0.5'; use 0 or 1"),
        ("0.5", "0,5", "17 fields"),
        ("v/", "../v/", "leaves the data folder"),
        ("v/", "v\\..\\..\\", "leaves the data folder"),
        ("v/", "/v/", "leaves the data folder"),
        ("v/", "C:\\v\\", "leaves the data folder"),
        ("v/1.jpg", "face", "not an image name"),
        (GOOD_ROW, "image,arousal,valence,expression,aus", "in this order"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, old, new, cause):
    path = write_lines(tmp_path / "rows.txt", GOOD_ROW, GOOD_ROW.replace(old, new))
    with pytest.raises(UserError) as error:
        read_rows(path)
    assert f"{path}, line 3: " in str(error.value) and cause in str(error.value)


def test_empty_and_utf16_files(tmp_path):
    with pytest.raises(UserError, match="has no rows"):
        read_rows(write_lines(tmp_path / "empty.txt"))
    (tmp_path / "wide.txt").write_text(GOOD_ROW, encoding="utf-16")
    with pytest.raises(UserError, match="not UTF-8"):
        read_rows(tmp_path / "wide.txt")


def test_a_valence_of_minus_one_is_a_label_and_minus_five_is_not(tmp_path):
    rows = read_rows(write_lines(tmp_path / "rows.txt", "v/1.jpg,-1,-5,-1" + ",-1" * 11 + ",1"))
    np.testing.assert_array_equal(rows.labels[0], [-1, *[np.nan] * 13, 1])
