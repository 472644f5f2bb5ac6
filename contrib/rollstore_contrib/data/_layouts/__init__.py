"""A reader for each library's layout. Readers use only the public names of `rollstore_contrib.data`."""
