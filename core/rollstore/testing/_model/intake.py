"""What the model does to records before it stores them: the kit's hook, and declared fields."""

from typing import Any

import numpy as np

from rollstore._base.errors import RecordError
from rollstore.testing._model.buffer import Client, Model, Offer, Write

# The kit's hook goes by the reward.
DROPPED, LARGEST, REFUSED = -4, 2, 4


def cast(data: dict[str, Any], declared: dict[str, str], prefix: str = "") -> dict[str, Any]:
    """The kit declares only shapes that its records have."""
    result = dict(data)
    for name, value in data.items():
        if isinstance(value, dict):
            result[name] = cast(value, declared, f"{prefix}{name}.")
        elif prefix + name in declared:
            if value is None:
                raise RecordError
            result[name] = value.astype(declared[prefix + name].partition("[")[0])
            if result[name].dtype.kind in "iu" and result[name].tolist() != value.tolist():
                raise RecordError
    return result


def _curate(offers: list[Offer]) -> None:
    if any(offer.data["reward"] == REFUSED and offer.data["truncated"] for offer in offers):
        raise RecordError
    for offer in offers:
        offer.dropped = offer.data["reward"] == DROPPED
        offer.data = offer.data | {"reward": np.minimum(offer.data["reward"], np.float32(LARGEST))}
    for key in {offer.group for offer in offers}:
        members = [offer for offer in offers if offer.group == key]
        if len(members) == members[0].group_size:  # a group that is here whole shrinks to what is left of it
            for offer in members:
                offer.group_size = sum(not each.dropped for each in members)


def offers_of(model: Model, client: Client, write: Write) -> list[Offer]:
    priorities: list[Any] = write.priority or [None] * len(write.data)
    offers = [
        Offer(data, priority, version, group, write.group_size, episode)
        for data, priority, version, group, episode in zip(
            write.data, priorities, write.version, write.group, write.episode, strict=True
        )
    ]
    for offer, attempt in zip(offers, write.attempt or (), strict=False):
        offer.attempt = attempt
    if client.curates:
        _curate(offers)
    for offer in offers:
        if not offer.dropped:
            client.check_priorities([offer.priority or 0])
            offer.data = cast(offer.data, model.settings["fields"])
    return offers
