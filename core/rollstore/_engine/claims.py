"""Turns a read into the entry that claims its units."""

import msgspec
import numpy as np

from rollstore._format import entries
from rollstore._format.entries_2 import ExtendedClaim
from rollstore._format.state import budgets
from rollstore._format.state.selections import Selection
from rollstore._selection.field_values import refuse_text
from rollstore._selection.picking import Picks
from rollstore._selection.read import Read
from rollstore._selection.where import require_indexed

# Readers that race send spare candidates, so that the slower one does not lose its whole claim.
CANDIDATES_PER_PICK = 3


def check_fields(read: Read, indexed: tuple[str, ...]) -> None:
    """Raise ConfigError unless all that the read goes by is indexed."""
    for field in read.picker.indexed_fields():
        require_indexed("a strategy", field, indexed)
    for field, _ in read.budget:
        require_indexed("a budget", field, indexed, or_metadata=False)
    if read.varied is not None:
        require_indexed("Groups(varied=)", read.varied, indexed, or_metadata=False)


def check_lengths(selection: Selection, anchors: np.ndarray, budget: budgets.Budget) -> None:
    """Raise ConfigError unless the budget can count these units."""
    for field in budget:
        refuse_text(selection.records, field, selection.members(anchors)[0], "a budget")


def cut_to_budget(selection: Selection, picks: Picks, budget: budgets.Budget) -> tuple[Picks, bool]:
    """Enough picks for the budget and some to spare, and whether they use it up."""
    lengths = budgets.unit_lengths(selection, picks.anchors, budget)
    count, used_up = budgets.fitting(lengths, budget)
    check_lengths(selection, picks.anchors[:count], budget)
    return picks.first(count * CANDIDATES_PER_PICK), used_up


def claim_of(read: Read, least: int, most: int) -> entries.Claim:
    claim = plain_claim_of(read, least, most)
    if not read.budget and read.varied is None:
        return claim
    extended = ExtendedClaim(*msgspec.structs.astuple(claim))
    extended.budget, extended.varied = dict(read.budget), read.varied
    return extended


def plain_claim_of(read: Read, least: int, most: int) -> entries.Claim:
    assert read.subscription is not None and read.unit.leased_as is not None
    return entries.Claim(
        read.subscription, read.unit.leased_as, least, most, None if read.where else read.min_version
    )
