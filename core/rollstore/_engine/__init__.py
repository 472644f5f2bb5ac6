"""Runs a buffer on a backend: follows the log, holds payloads, picks records and waits."""
