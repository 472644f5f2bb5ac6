"""What an import did."""

import dataclasses
import logging

logger = logging.getLogger("rollstore")


@dataclasses.dataclass
class ImportReport:
    """`mapping` gives the source's column for each field. `inferred` and `warnings` are sentences."""

    records: int = 0
    episodes: int = 0
    terminated: int = 0
    truncated: int = 0
    mapping: dict[str, str] = dataclasses.field(default_factory=dict)
    inferred: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        total = f"Imported {self.records:,} records"
        if self.episodes:
            total += f" in {self.episodes:,} episodes"
            total += f" ({self.terminated:,} terminated, {self.truncated:,} truncated)"
        mapping = [f"  {field:<10} <- {column}" for field, column in self.mapping.items()]
        return "\n".join([f"{total}.", *mapping, *self.inferred])


def add_once(sentences: list[str], sentence: str) -> None:
    if sentence not in sentences:
        sentences.append(sentence)
