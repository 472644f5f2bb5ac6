"""Runs a buffer on a backend: follows the log, writes, reads, compacts and takes snapshots."""
