"""Brings data from files, databases and data sets into a buffer, and takes it out again."""

from rollstore_contrib.data._exporting import export_data
from rollstore_contrib.data._format import DataError, Format, Source
from rollstore_contrib.data._importing import import_data
from rollstore_contrib.data._report import ImportReport

__all__ = ["DataError", "Format", "ImportReport", "Source", "export_data", "import_data"]
