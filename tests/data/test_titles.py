import pytest

from seqaudit.core.errors import InputError
from seqaudit.data.titles import read_titles
from tests.shared import get_shared_path


@pytest.mark.parametrize(
    "content",
    [
        'movieId,title,genres\n007,"Misérables, Les",Drama\n8,Heat,Crime\n9,,\n',
        "Catalogue\nProduct Name;Price;SKU\nMisérables, Les;1;007\nHeat;2;8\n".encode("cp1252"),
        "item_id:token\tmovie_title:token_seq\tyear:token\n007\tMisérables, Les\t1995\n8\tHeat\t1995\n",
        "007::Misérables, Les::Drama|Musical\n8::Heat::Crime\n".encode("latin-1"),
        "007::Misérables, Les::Drama|Musical\n8::Heat::Crime\n",
        "nummer\ttitel\n007\tMisérables, Les\n8\tHeat\n",
        '{"id": "007", "name": "Misérables, Les"}\n{"id": 8, "name": "Heat"}\n',
    ],
)
def test_titles_are_read_from_every_format(save_log, content):
    assert read_titles(save_log(content)) == {"007": "Misérables, Les", "8": "Heat"}


@pytest.mark.parametrize(
    ("encoding", "titles"),
    [
        ("cp1251", ["Ирония судьбы", "Москва слезам не верит", "Бриллиантовая рука"]),
        ("cp1252", ["Le Fabuleux Destin d'Amélie Poulain", "À bout de souffle", "La Règle du jeu"]),
        ("cp1250", ["Popiół i diament", "Człowiek z żelaza", "Krótki film o miłości"]),
        ("shift_jis", ["千と千尋の神隠し", "となりのトトロ", "七人の侍"]),
    ],
)
def test_titles_in_a_legacy_encoding_are_decoded(save_log, encoding, titles):
    content = "item_id,title\n" + "".join(f"{index},{title}\n" for index, title in enumerate(titles))
    assert list(read_titles(save_log(content.encode(encoding))).values()) == titles


def test_file_without_a_title_column_is_rejected(save_log):
    with pytest.raises(InputError, match=r"^log: expected columns named item_id and title"):
        read_titles(save_log("user_id,item_id,timestamp\n1,2,3\n"))


@pytest.mark.parametrize(
    ("name", "count", "title"),
    [("ml-100k.item", 1682, "Maverick"), ("ml-1m-movies.dat", 3883, "Misérables, Les (1995)")],
)
def test_published_title_files_are_read(name, count, title):
    titles = read_titles(get_shared_path(f"data/{name}"))
    assert (len(titles), titles["73"]) == (count, title)


def test_title_ids_with_a_float_suffix_match_integer_ids(save_log):
    assert read_titles(save_log("item_id,title\n7.0,Heat\n8.0,Up\n"))["7"] == "Heat"


@pytest.mark.parametrize(
    ("encoding", "other_titles"),
    [
        ("cp1251", ["Ирония судьбы", "Брат"]),
        ("cp1252", ["El niño", "La Planète sauvage"]),
        ("cp1250", ["Człowiek z żelaza", "Krótki film o miłości"] * 10),
    ],
)
def test_a_few_titles_in_a_legacy_encoding_among_english_ones_are_decoded(save_log, encoding, other_titles):
    titles = [f"The Story of the Year, Part {index}" for index in range(2000)] + other_titles
    content = "item_id;title\n" + "".join(f"{index};{title}\n" for index, title in enumerate(titles))
    assert list(read_titles(save_log(content.encode(encoding))).values()) == titles


@pytest.mark.parametrize(
    "content",
    [
        "item_id,genre\n1,Drama\n2,Comedy\n",
        "item_id,genre\ntea,Drinks\njam,Food\n",
        '{"item_id": 1, "genre": "Drama"}',
        "item_id,label\n" + "".join(f"{index},Drama\n" for index in range(20)),
        "".join(f"{index},Drama\n" for index in range(20)),
        "1,4,1700000000\n2,5,1700000001\n",
    ],
)
def test_categories_and_numbers_are_not_titles(save_log, content):
    with pytest.raises(InputError, match="columns named item_id and title"):
        read_titles(save_log(content))
