"""What the fleet's lists share: numbered pages, and the limit that a token's sites and environments put on them."""

from collections.abc import Iterable
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from joomiz.storage.database import Statement
from joomiz.storage.rows import Table, Where
from joomiz.storage.sifting import Sieve

R = TypeVar("R", bound=Struct)
T = TypeVar("T")

Scope = tuple[tuple[str, str], ...]
"""The pairs of site and environment that something touches. An instance that has none has an empty text."""

MOST_COUNTED = 10_000
"""A total counts no further than this past the start of its page, or each page would cost all of history."""

Search = Annotated[str, Meta(max_length=200)]


class Limits(Struct, frozen=True):
    """None is no limit."""

    sites: tuple[str, ...] | None
    environments: tuple[str, ...] | None

    def on_columns(self) -> Where:
        return Where().among("site", self.sites).among("environment", self.environments)

    def on_scopes(self) -> Where:
        """For rows with a `scope_id`, all of whose scope must be within the limits."""
        if not (self.sites or self.environments):
            return Where()
        within = self.on_columns()
        return Where().add(f"scope_id NOT IN (SELECT id FROM fleet_scopes WHERE NOT ({within}))", **within.values)


class Paging(Struct, frozen=True, kw_only=True, rename="camel"):
    page: Annotated[int, Meta(ge=1)] = 1
    page_size: Annotated[int, Meta(ge=1, le=100)] = 25
    direction: Literal["asc", "desc"] = "asc"

    @property
    def offset(self) -> int:
        """Past any table's end at most, which leaves a sieve's budget within 64 bits."""
        return min((self.page - 1) * self.page_size, 1 << 48)

    def order(self, sort: str) -> str:
        """Whichever way it runs, ties go by rising id."""
        return f"{sort} {'DESC' if self.direction == 'desc' else 'ASC'}, id"


class Found(Struct, Generic[T], frozen=True):
    """One page, and how many there are on all pages."""

    items: list[T]
    total: int


class ScopeRow(Struct, frozen=True):
    id: str
    site: str
    environment: str


_SCOPES = Table("fleet_scopes", ScopeRow)


async def read_page(sieve: Sieve, record: type[R], columns: str, paging: Paging) -> Found[R]:
    """The total is counted last, so a row that a newer one pushes to the next page is still promised."""
    items = await sieve.page(record, columns, paging.offset, paging.page_size)
    return Found(items, await sieve.count(paging.offset + MOST_COUNTED))


def keep_scopes(scopes: Iterable[tuple[str, Scope]]) -> Statement:
    rows = [ScopeRow(id, *pair) for id, scope in sorted(scopes) for pair in scope]
    return _SCOPES.insert(*rows, on_conflict="DO NOTHING")
