import pytest


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if request.param == "cpu":  # so that its tensors take the way in that those of a GPU take
        from rollstore._records import tensors

        monkeypatch.setattr(tensors, "is_off_host", tensors.is_plain_tensor)
    return request.param


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.cuda
