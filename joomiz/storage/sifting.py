"""Pages and totals of a long table, in any order and under any filters, without reading what history has piled up.

There are two ways to a page. One walks an index that has the page's order and skips the rows that do not match, which
is quick if many match. The other takes a shortcut, an index that finds the matches, and sorts them, which is quick if
few do. Neither database knows which it will be. So both are tried on a budget of rows, which grows until one is enough.
"""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from joomiz.storage.database import Database
from joomiz.storage.rows import R, Where, column, query
from joomiz.storage.strands import Strands, Wanted, matching

_FIRST_BUDGET = 20
"""Rows to read for each that is asked for."""


class Path(NamedTuple):
    """What an index finds, in which order, and what is then left to check in each row of the listed table.

    A shortcut may lie in another table, whose column `id` names the listed rows.
    """

    table: str
    found: Where
    order: str
    rest: Where


class Filter(NamedTuple):
    table: str
    time: str
    wanted: Wanted
    """Narrowest first. Each column leads an index that goes on by `time`."""
    within: Where
    """More conditions on the columns of the table's strands."""
    besides: Where
    """Conditions that no strand settles."""

    @property
    def narrowest(self) -> str | None:
        return next((name for name, choices in self.wanted.items() if len(choices) == 1), None)

    @property
    def whole(self) -> Where:
        return matching(self.wanted) & self.within & self.besides

    def walk(self, sort: str, order: str, span: Where) -> Path:
        """Along the index that has this order, which begins with `sort`. That index must also serve `span`."""
        lead = self.narrowest if sort == self.time else sort
        found = matching({name: choices for name, choices in self.wanted.items() if name == lead})
        rest = matching({name: choices for name, choices in self.wanted.items() if name != lead})
        return Path(self.table, found & span, order, rest & self.within & self.besides)

    async def shortcuts(self, database: Database, span: Where, strands: Strands, then: Where) -> list[Path]:
        """The narrowest column's index, and unless that settles all, the strands."""
        single = [self.walk(self.time, self.time, span)] if self.narrowest else []
        settled = len(self.wanted) == len(single) and not self.within
        return single if settled else [*await self.stranded(database, strands, then), *single]

    async def stranded(self, database: Database, strands: Strands, then: Where) -> list[Path]:
        """Through the strands that match, unless there are too many. `then` is on the rest of their index."""
        keys = await strands.matching(database, self.wanted, self.within)
        if keys is None:
            return []
        # The empty key finds nothing. Given just one key, SQLite would not see that the rows come in its order.
        found = Where().among(strands.key, [*keys, ""], label="strand")
        return [Path(self.table, found & then, strands.key, self.besides)]


class Sieve:
    """One list. Its `shortcuts` are looked for once at most, and only if the walk is not enough."""

    def __init__(
        self, database: Database, walk: Path, shortcuts: Callable[[], Awaitable[list[Path]]] | None = None
    ) -> None:
        self._database, self._walk, self._find = database, walk, shortcuts
        self._found: list[Path] = []

    async def page(self, record: type[R], columns: str, offset: int, limit: int) -> list[R]:
        walk = self._walk

        async def read(ids: str, path: Path, **values: object) -> list[R]:
            # The page is chosen first, so that no row is read in full only to be sorted and skipped.
            sql = f"""SELECT {columns} FROM {walk.table} WHERE id IN ({ids} LIMIT :limit OFFSET :offset)
                      ORDER BY {walk.order}"""
            values |= path.found.values | path.rest.values
            return await self._database.all(query(record, sql, offset=offset, limit=limit, **values))

        # The outer query keeps the inner one's order. To say so would make SQLite read the whole budget and sort it.
        walked = f"""SELECT id FROM (SELECT id, ({walk.rest}) AS wanted FROM {walk.table} WHERE {walk.found}
                                     ORDER BY {walk.order} LIMIT :budget) AS walked WHERE wanted"""
        budget = _FIRST_BUDGET * (offset + limit)
        while walk.rest:
            if len(rows := await read(walked, walk, budget=budget)) == limit:
                return rows
            if await self._size(walk, budget) < budget or not await self._shortcuts():
                break
            if path := await self._shortcut_under(budget):
                sorted_by = re.sub(" (ASC|DESC)", "", walk.order)
                matches = f"WITH matches AS MATERIALIZED (SELECT {sorted_by} {self._matches(path)})"
                return await read(f"{matches} SELECT id FROM matches ORDER BY {walk.order}", path)
            budget *= 4
        return await read(f"SELECT id {self._matches(walk)} ORDER BY {walk.order}", walk)

    async def count(self, most: int) -> int:
        for path in await self._shortcuts() if self._walk.rest else [self._walk]:
            if not path.rest:
                return await self._size(path, most)
        path = await self._shortcut_under(most) or self._walk
        return await self._counted(self._matches(path), path.found & path.rest, most)

    async def _shortcuts(self) -> list[Path]:
        if self._find:
            self._found, self._find = await self._find(), None
        return self._found

    async def _shortcut_under(self, most: int) -> Path | None:
        for path in await self._shortcuts():
            if await self._size(path, most) < most:
                return path
        return None

    async def _size(self, path: Path, most: int) -> int:
        # The order holds PostgreSQL to a shortcut's index, where it might hope to find enough by scanning the table.
        order = "" if path is self._walk else f"ORDER BY {path.order}"
        return await self._counted(f"FROM {path.table} WHERE {path.found} {order}", path.found, most)

    async def _counted(self, source: str, where: Where, most: int) -> int:
        sql = f"SELECT count(*) FROM (SELECT 1 {source} LIMIT :most) AS counted"
        return int(await self._database.one(column(sql, most=most, **where.values)))

    def _matches(self, path: Path) -> str:
        """The CASE keeps the rest of the conditions from choosing an index."""
        table = self._walk.table
        found = path.found if path.table == table else f"id IN (SELECT id FROM {path.table} WHERE {path.found})"
        return f"FROM {table} WHERE {found}" + (f" AND CASE WHEN {path.rest} THEN TRUE END" if path.rest else "")
