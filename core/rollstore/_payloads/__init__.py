"""Where the values of records are kept: in memory, or in a backend's chunks."""
