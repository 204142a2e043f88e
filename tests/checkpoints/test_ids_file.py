"""Reading and writing the item ids file."""

import pytest

import seqaudit
from seqaudit.checkpoints.side_files import read_ids, write_ids
from tests.checkpoints import synthetic

IDS = ["007", "Misérables, Les", '12" single']
SERIALIZATIONS = {
    "BOM, CRLF and whitespace": '\ufeff007\r\n\r\n Misérables, Les \r\n12" single',
    "quoted where needed": '007\n"Misérables, Les"\n"12"" single"\n',
    "all quoted, and an empty column": '"007";\n"Misérables, Les";\n"12"" single";\n',
}


@pytest.mark.parametrize("serialization", SERIALIZATIONS)
def test_all_serializations_parse_to_the_same_ids(tmp_path, serialization):
    (tmp_path / "items.txt").write_bytes(SERIALIZATIONS[serialization].encode())
    assert read_ids(tmp_path / "items.txt") == IDS


@pytest.mark.parametrize("ids", [IDS, ['"Heroes"', '"', '""'], ["a,", "b;"]])
def test_ids_round_trip(tmp_path, ids):
    write_ids(ids, tmp_path / "items.txt")
    assert read_ids(tmp_path / "items.txt") == ids


def test_ids_allow_spaces_and_emoji_but_not_control_characters(tmp_path):
    path = synthetic.save_checkpoint(synthetic.make_paper_weights(), tmp_path)
    ids = ["no\xa0break", "👩\u200d🔬", *synthetic.IDS[2:]]
    assert list(seqaudit.load_model(path, items=synthetic.write_ids(tmp_path, ids)).items.ids) == ids
    assert "unprintable" in synthetic.get_load_error(path, items=synthetic.write_ids(tmp_path, ["a\tb", *ids[1:]]))
