"""A pair of quotes on different lines is a multiline field, two stray quotes, or an error."""

import pandas as pd
import pytest

from recbole_spectral import SpectralError
from recbole_spectral.io import text_files
from tests.io.helpers import read_frame, read_text

HEADER = "user,item,note,shop\n"
# Either one row (user 1) with a multiline note, or two rows (users 1 and 2) with a stray quote
# each. Both interpretations have four fields per row.
AMBIGUOUS_ROWS = '1,a,"12 inch,x\n2,b,7",x\n'
ESCAPED_QUOTE_ROW = '3,c,"7"" single",x\n'
STRAY_QUOTE_ROW = '4,d,7" single,x\n'


@pytest.mark.parametrize(
    ("text", "expected_users"),
    [
        pytest.param(HEADER + AMBIGUOUS_ROWS + ESCAPED_QUOTE_ROW, "13", id="escaped_quote"),
        pytest.param(HEADER + AMBIGUOUS_ROWS + '3,c,"x\ny",x\n', "13", id="multiline_field"),
        pytest.param('"user","item","note","shop"\n' + AMBIGUOUS_ROWS, "1", id="quoted_header"),
        pytest.param(HEADER + AMBIGUOUS_ROWS + STRAY_QUOTE_ROW, "124", id="stray_quote"),
        pytest.param(HEADER + '1,a,"12 inch,x\n2,b,x,7"\n', "12", id="field_count"),
        pytest.param('note\tuser\titem\n"x\ty"\t1\ta\n', "1", id="quoted_tab"),
        pytest.param('note\tshop\tuser\titem\n"x\ty"\t1\ta\n', "1", id="stray_quotes_around_tab"),
    ],
)
def test_evidence_in_any_chunk_decides_quoting(text, expected_users, monkeypatch):
    """Each character of `expected_users` is the user ID of one row."""
    monkeypatch.setattr(text_files, "CHUNK_SIZE", 20)

    assert "".join(read_text(text)["user"]) == expected_users


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(AMBIGUOUS_ROWS, id="no_evidence"),
        pytest.param(AMBIGUOUS_ROWS + '3,c,"x, y",x\n', id="only_quoted_separator"),
        pytest.param(AMBIGUOUS_ROWS + ESCAPED_QUOTE_ROW + STRAY_QUOTE_ROW, id="conflict"),
        pytest.param('1,a,"12 inch\n2,b,7"\n', id="short_rows"),
    ],
)
def test_ambiguous_quotes_are_rejected_with_line_number(rows):
    with pytest.raises(SpectralError, match=r"log\.csv, line 3: a quote may start a multiline"):
        read_text(f"{HEADER}0,z,,x\n{rows}")


def test_ambiguous_quote_after_stray_quote_is_rejected_with_line_number():
    # The quote on line 3 could close the stray quote on line 2, or open a field.
    rows = '1,a,x,"12 inch\n2,b,x,",y\n3,c,x,7"\n'

    with pytest.raises(SpectralError, match=r"log\.csv, line 3: a quote may start a multiline"):
        read_text(HEADER + rows + ESCAPED_QUOTE_ROW)


def test_multiline_spreadsheet_cell_is_never_ambiguous():
    pd.DataFrame({"user": [1], "item": "a", "note": "x\n2,b,y"}).to_excel("log.xlsx", index=False)

    assert read_frame("log.xlsx")["user"].tolist() == ["1"]


@pytest.mark.parametrize("chunk_size", range(40, 100, 7))
def test_stray_quote_does_not_move_chunk_boundary_into_field(chunk_size, monkeypatch):
    rows = [STRAY_QUOTE_ROW, *['3,c,"first line\nsecond line",x\n'] * 5] * 3
    monkeypatch.setattr(text_files, "CHUNK_SIZE", chunk_size)

    users = read_text(HEADER + "".join(rows))["user"]

    assert "".join(users) == "433333" * 3
