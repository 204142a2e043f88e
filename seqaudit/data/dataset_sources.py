"""Download locations of the paper's five datasets. Imports no heavy library, because the CLI's help uses it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DatasetSource:
    url: str
    credit: str
    log_member: str | None = None  # path inside the archive; None if the download is the log itself
    titles_member: str | None = None
    log_md5: str | None = None  # of the extracted log, if the publisher provides one

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


_GROUPLENS = "GroupLens (Harper and Konstan, 2015). Its terms forbid redistribution."

DATASET_SOURCES = {
    "beauty": DatasetSource(
        "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/ratings_Beauty.csv",
        "Amazon product data (McAuley et al., 2015).",
    ),
    "ml-1m": DatasetSource(
        "https://files.grouplens.org/datasets/movielens/ml-1m.zip",
        _GROUPLENS,
        log_member="ml-1m/ratings.dat",
        titles_member="ml-1m/movies.dat",
    ),
    "ml-20m": DatasetSource(
        "https://files.grouplens.org/datasets/movielens/ml-20m.zip",
        _GROUPLENS,
        log_member="ml-20m/ratings.csv",
        titles_member="ml-20m/movies.csv",
    ),
    "lastfm": DatasetSource(
        "https://zenodo.org/records/6090214/files/lastfm-dataset-1K.tar.gz",
        "Last.fm 1K users (Celma, 2010). For non-commercial use.",
        log_member="lastfm-dataset-1K/userid-timestamp-artid-artname-traid-traname.tsv",
        log_md5="64747b21563e3d2aa95751e0ddc46b68",  # from the dataset's README.txt
    ),
    "steam": DatasetSource(
        "https://cseweb.ucsd.edu/~wckang/steam_reviews.json.gz",
        "Steam reviews (Kang and McAuley, 2018).",
    ),
}
