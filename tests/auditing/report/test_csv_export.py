import csv
import io

from hypothesis import example, given
from hypothesis import strategies as st

from deepshap.auditing.report.csv_export import to_csv


@given(st.text("=+-@\t\r\n ',\"a1é"))
@example("=1+1")
def test_text_round_trips_and_is_never_a_formula(text):
    table = to_csv([text, "value"], [{text: text, "value": -1.5}])
    (header, _), (cell, number) = csv.reader(io.StringIO(table.decode("utf-8-sig"), newline=""))
    assert header == cell
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(("=", "+", "-", "@")) or set(cell[1:]) == {"1"}
    assert number == "-1.5"


def test_a_negative_number_from_a_users_table_remains_a_number():
    cells = ["-3", "-0.25", "-1e-05", "-1+2", "-A1"]
    lines = to_csv(["x"], [{"x": cell} for cell in cells]).decode("utf-8-sig").split()
    assert lines == ["x", "-3", "-0.25", "-1e-05", "'-1+2", "'-A1"]
