import io
import zipfile

import pytest

from seqaudit.core.errors import InputError
from seqaudit.data.titles import read_titles
from tests.data.conftest import get_histories

NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
STYLES = '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>'
ROWS = [["user", "item"], [1, 4], [1, "007"]]


def format_cell(value):
    """Text is an inline string, an integer a number, a float a date, and bytes are the cell's XML."""
    if isinstance(value, str):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
    return value.decode() if isinstance(value, bytes) else f'<c s="{isinstance(value, float):d}"><v>{value}</v></c>'


def encode_workbook(sheets, shared_string=""):
    entries = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    links = "".join(
        f'<Relationship Id="{name}" Type="{NAMESPACE}/worksheet" Target="worksheets/{name}.xml"/>' for name in sheets
    )
    members = {
        "_rels/.rels": f'<Relationships><Relationship Id="1" Type="{NAMESPACE}/officeDocument" '
        'Target="xl/workbook.xml"/></Relationships>',
        "xl/workbook.xml": f'<workbook xmlns:r="{NAMESPACE}"><sheets>{entries}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": f"<Relationships>{links}</Relationships>",
        "xl/styles.xml": STYLES,
        "xl/sharedStrings.xml": f"<sst><si><t>{shared_string}</t></si></sst>",
    }
    for name, rows in sheets.items():
        body = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
        members[f"xl/worksheets/{name}.xml"] = f"<worksheet><sheetData>{body}</sheetData></worksheet>"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in members.items():
            archive.writestr(name, xml)
    return buffer.getvalue()


def test_sheet_with_a_header_is_read_below_its_title(load_log):
    rows = [["Export"], [], ["user", "item", "time"], [1, "007", 45322.5], [1, b'<c t="s"><v>0</v></c>', 45322.0]]
    log = load_log(encode_workbook({"Notes": [["Exported by", "Jo"]], "Events": rows, "Empty": []}, "tea, green"))
    assert get_histories(log) == {"1": ["tea, green", "007"]}
    assert log.times.tolist() == [1706659200, 1706702400]
    assert "Only the sheet 'Events' was read." in log.summary.notes


def test_date_and_time_cells_are_joined(load_log):
    rows = [["user", "item", "date", "time"], [1, 5, 45322.0, 0.5], [1, 4, 45322.0, 0.25]]
    assert load_log(encode_workbook({"Events": rows})).times.tolist() == [1706680800, 1706702400]


def test_sheet_option_selects_among_several_logs(read_histories):
    content = encode_workbook({"May": [*ROWS, [2, 9]], "June": ROWS})
    with pytest.raises(InputError, match=r"'May', 'June'\. Pass --sheet"):
        read_histories(content)
    with pytest.raises(InputError, match="'July' is not among the sheets"):
        read_histories(content, sheet="July")
    assert read_histories(content, sheet="June") == {"1": ["4", "007"]}


def test_titles_are_read_from_a_workbook(save_log):
    content = encode_workbook({"Events": ROWS, "Titles": [["item_id", "title"], [4, "Брат"]]})
    assert read_titles(save_log(content)) == {"4": "Брат"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[2, 1234567890123450000]], "row 4: the item id .* was reformatted as a number"),
        ([[], [2]], "row 5: the item is missing"),
        ([[b'<c r="XFD1048576"><v>1</v></c>']], "spans more than 20,000,000 cells"),
        ([[2, " " * 8_000_000]], "expands to more than"),
        ([[b'<c t="s"><v>0</v></c>' * 6000]], "characters in its cells"),
        ([[b"<c>"]], "corrupt"),
    ],
)
def test_invalid_or_oversized_workbook_is_rejected(load_log, rows, message):
    with pytest.raises(InputError, match=f"^log: .*{message}"):
        load_log(encode_workbook({"Events": ROWS + rows}, "x" * 100_000))
