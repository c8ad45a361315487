"""The `postgres-reader` type: a login that can read a database which another resource manages."""

from joomiz.provisioners import DRIFT, MISSING, Failure, Object, Observed, Resource, ResourceType
from joomiz.provisioners.postgres import roles
from joomiz.provisioners.postgres.server import NAME, OUTPUTS, Connection, Server, identifier, rows_of, value_of
from joomiz.provisioners.schemas import about, record


class Reader(ResourceType):
    """A retained reader keeps its mark, so that the database's team can still withdraw its access."""

    name = "postgres-reader"
    kind = "consumed-resource"
    schema = record({"database": about("The name of a postgres-database.", NAME)}, required=["database"])
    outputs = OUTPUTS
    replace_on = ("database",)
    concurrency = 4

    def __init__(self, server: Server) -> None:
        self._server = server

    def ensure(self, resource: Resource) -> Object:
        return self._server.run(self._ensure, resource, lock=resource.spec["database"])

    def remove(self, resource: Resource) -> None:
        self._server.run(self._remove, resource, lock=resource.spec["database"])

    def observe(self, resource: Resource) -> Observed:
        return self._server.run(self._observe, resource)

    def _ensure(self, connection: Connection, resource: Resource) -> Object:
        name, password = resource.spec["database"], self._server.password(resource)
        existing = roles.find_database(connection, name)
        if not (existing and existing.mark and existing.mark.admits(roles.mark_of(resource))):
            raise Failure(
                f"{resource.environment} has no database {name!r} that {resource.application.owner} may read; "
                "its team can add yours to its `readers`"
            )
        with self._server.connect(name) as inside, inside.transaction():
            role = roles.ensure_login(inside, resource, password)
            _close_public_schema(inside, existing.owner)
            group = _ensure_group(inside, name, existing.owner)
            inside.execute(f"GRANT {identifier(group)} TO {identifier(role)}")
        return self._server.outputs(name, role, password)

    def _remove(self, connection: Connection, resource: Resource) -> None:
        if not roles.is_marked(connection, resource):
            return
        roles.lock_out(connection, role := roles.role_of(resource))
        roles.drop(connection, role)

    def _observe(self, connection: Connection, resource: Resource) -> Observed:
        if not roles.is_marked(connection, resource):
            return MISSING
        reads = value_of(
            connection,
            """SELECT rolcanlogin AND has_database_privilege(pg_roles.oid, pg_database.oid, 'CONNECT')
            FROM pg_roles, pg_database WHERE rolname = $1 AND datname::text = $2""",
            roles.role_of(resource),
            resource.spec["database"],
        )
        return {} if reads else {DRIFT: "it can no longer connect to the database"}


def _close_public_schema(inside: Connection, owner: str) -> None:
    """In a database made before PostgreSQL 15, whoever can connect can create tables and functions there."""
    query = "SELECT has_schema_privilege('public', oid, 'CREATE') FROM pg_namespace WHERE nspname = 'public'"
    if value_of(inside, query):
        inside.execute(
            f"GRANT CREATE ON SCHEMA public TO {identifier(owner)}; REVOKE CREATE ON SCHEMA public FROM PUBLIC"
        )
        if value_of(inside, query):  # PostgreSQL only warns an administrator who may not revoke it.
            raise Failure("a reader could write to the schema `public`; have its owner revoke CREATE on it from PUBLIC")


def _ensure_group(inside: Connection, database: str, owner: str) -> str:
    """A role that reads what the owner has made, and what it will make."""
    name = roles.readers_of(owner)
    if not roles.exists(inside, name):
        roles.create(inside, name)
    group = identifier(name)
    inside.execute(f"GRANT CONNECT ON DATABASE {identifier(database)} TO {group}")
    for right in "USAGE ON SCHEMAS", "SELECT ON TABLES", "SELECT ON SEQUENCES":
        inside.execute(f"ALTER DEFAULT PRIVILEGES FOR ROLE {identifier(owner)} GRANT {right} TO {group}")
    query = (
        "SELECT nspname FROM pg_namespace WHERE nspname NOT LIKE 'pg\\_%' AND has_schema_privilege($1, oid, 'CREATE')"
    )
    if schemas := ", ".join(identifier(row[0]) for row in rows_of(inside, query, owner)):
        for right in "USAGE ON SCHEMA", "SELECT ON ALL TABLES IN SCHEMA", "SELECT ON ALL SEQUENCES IN SCHEMA":
            inside.execute(f"GRANT {right} {schemas} TO {group}")
    return name
