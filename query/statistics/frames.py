"""Fetching many rows of ids and scores."""

import duckdb
import pandas as pd


def fetch_frame(relation: duckdb.DuckDBPyRelation) -> pd.DataFrame:
    """As `relation.df()`, which makes an object of each text on the way. Whole numbers with a NULL become floats."""
    return relation.to_arrow_table().to_pandas()
