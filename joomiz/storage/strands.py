"""Newest-first pages of a long table under any mix of filters, at a cost that does not grow with the table.

An index on each filter fails where two values are each common and seldom meet, and an index for each mix would cost
every write. So one index holds the values that can be filtered by, joined into one text, and then the time. Rows with
the same text are a strand. There are few strands, each is in order of time, and a filter takes all of one or none of
it. A read hops from strand to strand, and then merges the heads of those that match.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from msgspec import Struct

from joomiz.storage.database import Database
from joomiz.storage.rows import Position, Where, query

R = TypeVar("R", bound=Struct)

Wanted = Mapping[str, Collection[str]]
"""The values that each of some columns may have."""

LAST = "\U0010ffff"
"""Sorts after any other character."""

_LATEST = 2**62
_MOST_HOPS = 1000


class Window(NamedTuple):
    """The newest `limit` rows that are from `since` on, before the time `until`, and before the cursor."""

    since: int | None
    until: int | None
    before: Position | None
    limit: int

    def tail(self, time: str, where: Where) -> tuple[str, dict[str, object]]:
        """What follows the table's name in a read of an index on `(time, id)`, and its values."""
        where.before(time, self.before).add(f"{time} >= :since", since=self.since)
        where.add(f"{time} < :until", until=self.until)
        return f"WHERE {where} ORDER BY {time} DESC, id DESC LIMIT :limit", where.values | {"limit": self.limit}

    def on(self, time: str, floor: int = -_LATEST) -> Where:
        """Always with both ends, which a database takes for a narrow range even if it has no statistics."""
        first = floor if self.since is None else max(floor, self.since)
        last = min(_LATEST if self.until is None else self.until - 1, self.before[0] if self.before else _LATEST)
        where = Where().add(f"{time} >= :first AND {time} <= :last", first=first, last=last)
        if self.before:
            where.add(
                f"({time} < :before_time OR id < :before_id)", before_time=self.before[0], before_id=self.before[1]
            )
        return where


class _Head(Struct, frozen=True):
    strand: str
    newest: int
    last_needed: int | None
    """The time of the row that would fill a page from this strand alone."""


class _Hop(Struct, frozen=True):
    strand: str
    matches: bool


class Strands:
    """Reads through an index on `(key, time + 0)`. No other index can serve these expressions, so none is chosen.

    For `matching` alone, a text may follow the key instead of a time. The index is then on `(key, text || '')`.
    """

    def __init__(
        self, table: str, then: str, columns: str, nullable: Collection[str] = (), *, text: bool = False
    ) -> None:
        self._table, self._columns = table, columns.split()
        self.then = f"({then} || '')" if text else f"({then} + 0)"
        parts = (f"coalesce({name}, '')" if name in nullable else name for name in self._columns)
        self.key = f"""({" || ' ' || ".join(parts)})"""

    def range(self, wanted: Wanted) -> Where:
        """The part of the index that holds what is wanted, as far as its leading columns each have one value."""
        prefix = ""
        for name in self._columns[:-1]:
            if len(wanted.get(name, ())) != 1:
                break
            prefix += f"{next(iter(wanted[name]))} "
        return Where().add(f"{self.key} >= :low AND {self.key} < :high", low=prefix, high=prefix + LAST)

    async def matching(self, database: Database, wanted: Wanted, within: Where) -> list[str] | None:
        """The strands that the filters on their columns let through, or None if there are too many to look at."""
        matches = matching({name: choices for name, choices in wanted.items() if name in self._columns}) & within
        sample = f"SELECT {matches} FROM {self._table} WHERE {self.key} = strand ORDER BY {self.then} LIMIT 1"
        sql = f"""{hops(self._table, self.key)} SELECT strand, coalesce(({sample}), FALSE) FROM strands
                  WHERE strand IS NOT NULL LIMIT {_MOST_HOPS}"""
        found = await database.all(query(_Hop, sql, **self.range(wanted).values, **matches.values))
        return [hop.strand for hop in found if hop.matches] if len(found) < _MOST_HOPS else None

    async def newest(
        self,
        database: Database,
        record: type[R],
        select: str,
        wanted: Wanted,
        window: Window,
        may_become: Callable[[str], Iterable[str]] = lambda strand: (),
    ) -> list[R]:
        """`may_become` gives the strands that a strand's rows may move to between the two queries of this read."""
        assert wanted.keys() <= set(self._columns), "a filter would take only part of a strand"
        matches = matching(wanted)
        heads = await self._heads(database, self.range(wanted), matches, window)

        async def read(floor: int) -> list[R]:
            keys = {key for head in heads if head.newest >= floor for key in (head.strand, *may_become(head.strand))}
            strands, span = Where().among(self.key, keys, label="strand"), window.on(self.then, floor)
            sql = f"""{select} WHERE {strands} AND {span} AND CASE WHEN {matches} THEN TRUE ELSE FALSE END
                      ORDER BY {self.then} DESC, id DESC LIMIT :limit"""
            values = strands.values | span.values | matches.values
            return await database.all(query(record, sql, limit=window.limit, **values))

        # Each of these times has a whole page of rows at or after it, so nothing older is needed.
        floors = [head.last_needed for head in heads if head.last_needed is not None]
        floors += [head.newest for head in heads[window.limit - 1 :]]
        # The page is short all the same if rows have since moved out of the filter.
        if floors and len(rows := await read(max(floors))) == window.limit:
            return rows
        return await read(-_LATEST) if heads else []

    async def _heads(self, database: Database, range: Where, matches: Where, window: Window) -> list[_Head]:
        """The matching strands that have rows in the window, newest first."""
        table, key, time, span = self._table, self.key, self.then, window.on(self.then)
        within = f"FROM {table} WHERE {key} = strand AND {span} ORDER BY {time} DESC LIMIT 1"
        sql = f"""{hops(table, key)}, heads AS MATERIALIZED (
                      SELECT strand, (SELECT CASE WHEN {matches} THEN {time} END {within}) AS newest FROM strands
                  )
                  SELECT strand, newest, (SELECT {time} {within} OFFSET {window.limit - 1:d}) FROM heads
                  WHERE newest IS NOT NULL ORDER BY newest DESC"""
        values = range.values | span.values | matches.values
        return await database.all(query(_Head, sql, **values))


def hops(table: str, key: str) -> str:
    """Opens a query in which `strands` has each value of an indexed `key` from `:low` to before `:high`, and a NULL."""
    return f"""WITH RECURSIVE strands (strand) AS (
                   SELECT (SELECT {key} FROM {table} WHERE {key} >= :low AND {key} < :high ORDER BY {key} LIMIT 1)
                   UNION ALL
                   SELECT (SELECT {key} FROM {table} WHERE {key} > strand AND {key} < :high ORDER BY {key} LIMIT 1)
                   FROM strands WHERE strand IS NOT NULL
               )"""


def matching(wanted: Wanted) -> Where:
    where = Where()
    for name, choices in wanted.items():
        where.among(name, choices, label=name)
    return where


def wanted(**values: str | Collection[str] | None) -> Wanted:
    """None is no filter."""
    return {name: [value] if isinstance(value, str) else value for name, value in values.items() if value is not None}
