"""Records and loads data sets with the installed LeRobot. As a script it does both, for version 2."""

import pickle
import sys

import numpy as np

LENGTHS = (5, 1, 7, 3)
IMAGE = {"shape": (64, 96, 3), "names": ["height", "width", "channels"]}


def dataset_class():
    import torch

    # torchvision's compiled operators do not load beside the CPU build of PyTorch. LeRobot's data sets use
    # none of them, but torchvision does not import unless this one is declared.
    if not hasattr(torch.ops.torchvision, "nms"):
        torch.library.define(
            "torchvision::nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        )
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset


def record(root, version):
    features = {
        "observation.state": {"dtype": "float32", "shape": (2,), "names": None},
        "observation.images.top": {"dtype": "video", **IMAGE},
        "observation.images.wrist": {"dtype": "image", **IMAGE},
        "action": {"dtype": "float32", "shape": (3,), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    }
    dataset = dataset_class().create("local/toy", 10, features, root=root, video_backend="pyav")
    rng = np.random.default_rng(0)
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            frame = {
                "observation.state": np.float32([episode, step]),
                "observation.images.top": np.full(IMAGE["shape"], (60 * episode, 30 * step, 99), np.uint8),
                "observation.images.wrist": rng.integers(0, 256, IMAGE["shape"], np.uint8),
                "action": rng.random(3, np.float32),
                "next.reward": np.float32([step]),
                "next.done": np.array([episode != 3 and step >= length - 2]),  # twice, as in PushT
            }
            task = f"task {episode % 2}"
            dataset.add_frame(frame | {"task": task}) if version == 3 else dataset.add_frame(frame, task)
        dataset.save_episode()
    if version == 3:
        dataset.finalize()


def load(root):
    return dataset_class()("local/toy", root=root, video_backend="pyav")


def frames(root):
    """With images as Rollstore has them: bytes, and the channels last."""

    def plain(value):
        if isinstance(value, str):
            return value
        is_image = value.shape[:1] == (3,) and value.ndim == 3
        return (value.permute(1, 2, 0) * 255).round().byte().numpy() if is_image else value.numpy()

    dataset = load(root)
    return [{name: plain(value) for name, value in dataset[n].items()} for n in range(len(dataset))]


if __name__ == "__main__":
    record(sys.argv[1], 2)
    with open(sys.argv[2], "wb") as file:
        pickle.dump(frames(sys.argv[1]), file)
