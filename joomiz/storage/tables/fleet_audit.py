"""The fleet's events in the one audit trail, indexed by instance, job and command."""

from typing import Literal

from msgspec import Struct

from joomiz.storage.database import Database, Query
from joomiz.storage.rows import Table, Where, column, query
from joomiz.storage.sifting import Filter, Path, Sieve
from joomiz.storage.strands import LAST, Strands, hops, wanted
from joomiz.storage.tables import people
from joomiz.storage.tables.fleet_jobs import Shown
from joomiz.storage.tables.fleet_lists import Found, Limits, Paging, read_page

Result = Literal["succeeded", "failed", "partially-succeeded", "denied"]


class Index(Struct, frozen=True):
    id: str
    at: int
    result: Result
    scope_id: str
    instance_id: str | None
    job_id: str | None
    command_id: str | None
    request_id: str
    action: str
    person_id: str | None


class Detail(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Kept in the audit event itself."""

    operation_id: str | None = None
    job_id: str | None = None
    item_id: str | None = None
    attempt_id: str | None = None
    preparation_id: str | None = None
    parameters: tuple[Shown, ...] = ()
    code: str | None = None


class FleetEvent(Index, frozen=True):
    detail: Detail
    actor: str
    """The subject, or an opaque id once that person is erased."""


class AuditFilter(Paging, frozen=True, kw_only=True):
    sort: Literal["occurredAt", "action", "outcome"] = "occurredAt"
    actor_id: str | None = None
    instance_id: str | None = None
    job_id: str | None = None
    operation_id: str | None = None
    outcome: Result | None = None
    request_id: str | None = None


class _Ids(Struct, frozen=True):
    lowest: str | None
    highest: str | None


INDEX = Table("fleet_audit", Index)

_ACTOR = "coalesce((SELECT subject FROM people WHERE people.id = person_id), person_id, 'system')"
_COLUMNS = f"{INDEX.columns}, (SELECT detail FROM audit WHERE audit.id = fleet_audit.id), {_ACTOR}"

_DEED = "result scope_id command_id"
_OF_ALL = Strands("fleet_audit", "at", _DEED, ["command_id"])
_OF_PERSON = Strands("fleet_audit", "at", f"person_id {_DEED}", ["command_id"])
_OF_INSTANCE = Strands("fleet_audit", "at", f"instance_id person_id {_DEED}", ["person_id", "command_id"])
_WEEK = 7 * 24 * 3600 * 1000


def by_id(id: str, limits: Limits) -> Query[FleetEvent]:
    where = limits.on_scopes().equal(id=id)
    return query(FleetEvent, f"SELECT {_COLUMNS} FROM fleet_audit WHERE {where}", **where.values)


async def matching(
    database: Database, filter: AuditFilter, since: int | None, until: int | None, limits: Limits
) -> Found[FleetEvent]:
    person = None if filter.actor_id is None else await database.first(people.by_subject(filter.actor_id))
    values = wanted(
        instance_id=filter.instance_id,
        person_id=person.id if person else filter.actor_id,
        command_id=filter.operation_id,
        result=filter.outcome,
    )
    events = Filter(INDEX.name, "at", values, limits.on_scopes(), Where())
    sort = {"occurredAt": "at", "action": "action", "outcome": "result"}[filter.sort]
    # No index but the strands' serves the second of these.
    span, stranded_span = (
        Where().add(f"{time} >= :since", since=since).add(f"{time} <= :until", until=until)
        for time in ("at", _OF_ALL.then)
    )

    async def shortcuts() -> list[Path]:
        strands = _OF_INSTANCE if "instance_id" in values else _OF_PERSON if "person_id" in values else _OF_ALL
        return await events.shortcuts(database, span, strands, stranded_span)

    order = filter.order(sort)
    if one := Where().narrowest_first(request_id=filter.request_id, job_id=filter.job_id):
        sieve = Sieve(database, Path(INDEX.name, one, order, events.whole & span))
    elif sort == "at" or not span:
        sieve = Sieve(database, events.walk(sort, order, span), shortcuts)
    else:
        ids = await _by_ids(database, sort, since, until)
        sieve = Sieve(database, events.walk(sort, order, ids & stranded_span), shortcuts)
    return await read_page(sieve, FleetEvent, _COLUMNS, filter)


async def _by_ids(database: Database, sort: str, since: int | None, until: int | None) -> Where:
    """The parts of an index on `(sort, id)` that hold a span of time, give or take a week.

    Ids rise with time, though not strictly, so each week is asked for its lowest and its highest.
    """
    week = f"(at / {_WEEK})"
    end = f"(SELECT id || '' FROM fleet_audit WHERE {week} = strand ORDER BY id || '' {{}} LIMIT 1)"
    sql = f"{hops(INDEX.name, week)} SELECT min({end.format('ASC')}), max({end.format('DESC')}) FROM strands"
    weeks = {"low": (since or 0) // _WEEK, "high": 2**62 if until is None else until // _WEEK + 1}
    ids = await database.one(query(_Ids, sql, **weeks))
    # A database seeks to an id only if it is told each value that comes before it in the index.
    sql = f"{hops(INDEX.name, sort)} SELECT strand FROM strands WHERE strand IS NOT NULL"
    where = Where().among(sort, await database.all(column(sql, low="", high=LAST)), label="every")
    return where.add("id >= :lowest AND id <= :highest", lowest=ids.lowest or "", highest=ids.highest or "")
