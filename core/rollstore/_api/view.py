"""A reader with some fields and a filter bound."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollstore._api.protocols import Reader
from rollstore._api.reads import field_names
from rollstore._batches.batch import Batch
from rollstore._selection.where import Where, parse_where

FieldNames = Sequence[str] | None
Conditions = Mapping[str, Any] | None


def given(fields: Any, where: Any) -> dict[str, Any]:
    """Only the keywords that are used, since a user's own reader may not know them."""
    return ({} if fields is None else {"fields": fields}) | ({"where": where} if where else {})


class View(Reader):
    """A call's own `where` must hold as well, and its own `fields` replace those of the view."""

    def __init__(self, reader: Reader, fields: FieldNames, where: Conditions) -> None:
        self._reader, self._fields, self._where = reader, field_names(fields), parse_where(where)

    def _bound(self, fields: FieldNames, where: Conditions) -> dict[str, Any]:
        return given(self._fields if fields is None else fields, Where(self._where + parse_where(where)))

    def sample(self, n: int, *, fields: FieldNames = None, where: Conditions = None, **others: Any) -> Batch:
        return self._reader.sample(n, **others, **self._bound(fields, where))

    def scan(
        self, batch_size: int, *, fields: FieldNames = None, where: Conditions = None, **others: Any
    ) -> Iterator[Batch]:
        return self._reader.scan(batch_size, **others, **self._bound(fields, where))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        self._reader.update_priorities(ids, priorities)

    def view(self, *, fields: FieldNames = None, where: Conditions = None) -> "View":
        return View(self, fields, where)

    def __repr__(self) -> str:
        return f"<View of {self._reader!r}>"
