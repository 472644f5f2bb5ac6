"""The user's side of records: `Batch`, and the checks on what is written."""
