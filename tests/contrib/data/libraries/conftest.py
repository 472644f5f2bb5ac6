"""Files that the real packages write, compared with what they read back. `make test-libraries` runs these."""

import os
import socket

import pytest

# Otherwise these libraries look for data sets and credentials on the network.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "NO_GCE_CHECK": "true",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    def refuse(*arguments):
        raise AssertionError(f"a library tried the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    home = {"HF_HOME": os.fspath(tmp_path_factory.getbasetemp() / "huggingface")}
    for name, value in (OFFLINE | home).items():
        monkeypatch.setenv(name, value)
