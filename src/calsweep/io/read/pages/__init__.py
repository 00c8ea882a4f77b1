"""Parquet columns of float lists, read page by page with no level expanded for each value.

It reads only what it can prove to be rows of one length with no nulls. For anything else it raises
`UnsupportedError`, and pyarrow takes over. What is certainly damaged raises OSError.
"""

from calsweep.io.read.pages.column import PageReader, chunk_of, open_column
from calsweep.io.read.pages.header import UnsupportedError

__all__ = ["PageReader", "UnsupportedError", "chunk_of", "open_column"]
