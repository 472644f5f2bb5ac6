"""Brings data from files, databases and data sets into a buffer, and takes it out again."""

from rollstore_contrib.data._arrays import Arrays
from rollstore_contrib.data._exporting import export_data
from rollstore_contrib.data._folder import Folder
from rollstore_contrib.data._format import DataError, Format, Source
from rollstore_contrib.data._importing import import_data
from rollstore_contrib.data._layout import Layout, Steps
from rollstore_contrib.data._report import ImportReport
from rollstore_contrib.data._table import Table

__all__ = [
    "Arrays",
    "DataError",
    "Folder",
    "Format",
    "ImportReport",
    "Layout",
    "Source",
    "Steps",
    "Table",
    "export_data",
    "import_data",
]
