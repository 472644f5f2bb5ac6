"""Rollstore in other libraries' training loops. Each module imports its own library, so none is here."""
