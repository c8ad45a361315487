import subprocess
from urllib.parse import quote

import pytest

from tests.provisioners.support import Served, change, fresh
from tests.support.programs import free_port, require, until

DATABASE, READER = "postgres-database", "postgres-reader"


@pytest.fixture(scope="module", params=["superuser", "createrole"])
def served(request, postgres, tmp_path_factory):
    """Hosted servers give no superuser, only a role that may create roles and databases."""
    url = postgres.url()
    if request.param == "createrole":
        postgres.sql(f"CREATE ROLE {(admin := fresh())} LOGIN CREATEROLE CREATEDB PASSWORD 'throwaway'")
        url = url.replace("//postgres:", f"//{admin}:")
    with Served("postgres", tmp_path_factory.mktemp("data"), JOOMIZ_POSTGRES_URL=url) as provisioner:
        yield provisioner


as_superuser = pytest.mark.parametrize("served", ["superuser"], indirect=True)


def refused(postgres, statement, url):
    with pytest.raises(AssertionError) as raised:
        postgres.sql(statement, url)
    return str(raised.value)


def made(postgres, uid):
    """How many roles and databases carry the uid in their name."""
    names = "SELECT rolname AS name FROM pg_roles UNION ALL SELECT datname FROM pg_database"
    return int(postgres.sql(f"SELECT count(*) FROM ({names}) AS names WHERE name LIKE '%{uid}%'"))


def test_it_passes_the_conformance_run(served, tmp_path):
    database = {"type": DATABASE, "spec": {"name": (name := fresh())}, "update": {"extensions": ["citext"]}}
    served.check([database, {"type": READER, "spec": {"database": name}}], tmp_path)


def test_a_database_is_open_to_its_own_role_alone_and_goes_without_a_trace(served, postgres):
    uid, other = fresh(), fresh()
    spec = {"name": f"""{uid} é"'; --/?%""", "extensions": ["citext"]}
    outputs, stranger = served.ensure(DATABASE, uid, spec), served.ensure(DATABASE, other, {"name": other})
    assert postgres.sql("CREATE TABLE t (a citext); SELECT current_database()", outputs["url"]) == spec["name"]
    assert "permission denied" in refused(
        postgres, "SELECT 1", f"{stranger['url'].rpartition('/')[0]}/{quote(spec['name'], '')}"
    )
    assert served.ensure(DATABASE, uid, spec) == outputs
    with subprocess.Popen([require("psql"), "-XAtq", outputs["url"]], stdin=-1, stdout=-1, stderr=-1) as client:
        client.stdin.write(b"SELECT 1;\n")
        client.stdin.flush()
        assert client.stdout.readline() == b"1\n"
        served.remove(DATABASE, uid, spec)
    assert made(postgres, uid) == 0


@as_superuser
def test_a_long_name_or_an_unlisted_extension_is_refused(served, postgres):
    uid = fresh()
    assert "takes 77 bytes" in served.failure(DATABASE, uid, {"name": uid + "é" * 32})
    assert "spec.extensions.0" in served.failure(DATABASE, uid, {"name": uid, "extensions": ["dblink"]})
    served.remove(DATABASE, uid, {"name": uid + "é" * 32})
    assert made(postgres, uid) == 0


@as_superuser
def test_edits_behind_its_back_are_drift_that_ensuring_undoes(served, postgres):
    spec = {"name": (uid := fresh()), "extensions": ["pg_trgm", "citext"], "connection-limit": 9, "readers": []}
    served.ensure(DATABASE, uid, spec)
    edits = f"GRANT CONNECT ON DATABASE {uid} TO PUBLIC; ALTER DATABASE {uid} CONNECTION LIMIT 3; DROP EXTENSION citext"
    postgres.sql(f"{edits}; ALTER DATABASE {uid} SET default_transaction_read_only = on", postgres.url(uid))
    drift = {"extensions": ["pg_trgm"], "connection-limit": 3, "readers": [], "$drift": "every role may connect to it"}
    assert served.observe(DATABASE, uid, spec) == drift
    served.ensure(DATABASE, uid, spec)
    assert served.observe(DATABASE, uid, spec) | {"name": uid} == spec
    postgres.sql(f"DROP DATABASE {uid} WITH (FORCE)")
    assert served.observe(DATABASE, uid, spec) == "missing"


def test_a_reader_reads_old_and_new_tables_while_the_owner_admits_it(served, postgres):
    uid, reader, analysts = fresh(), fresh(), {"team": "analysts"}
    owner, spec = served.ensure(DATABASE, uid, {"name": uid})["url"], {"database": uid}
    postgres.sql("CREATE TABLE old AS SELECT 1 AS n", owner)
    assert "add yours to its `readers`" in served.failure(READER, reader, spec, analysts)
    served.ensure(DATABASE, uid, {"name": uid, "readers": ["analysts"]})
    assert "other has no database" in served.failure(READER, reader, spec, analysts | {"environment": "other"})

    url = served.ensure(READER, reader, spec, analysts)["url"]
    postgres.sql("CREATE SCHEMA later; CREATE TABLE later.new AS SELECT 2 AS n", owner)
    assert postgres.sql("SELECT old.n + new.n FROM old, later.new", url) == "3"
    for statement in "DELETE FROM old", "CREATE TABLE mine ()", "CREATE TEMPORARY TABLE mine ()":
        assert "permission denied" in refused(postgres, statement, url)

    served.ensure(DATABASE, uid, {"name": uid})
    assert "not permitted to log in" in refused(postgres, "SELECT 1", url)
    assert "$drift" in served.observe(READER, reader, spec)
    served.remove(READER, reader, spec)
    assert (made(postgres, reader), postgres.sql("SELECT n FROM old", owner)) == (0, "1")


def test_a_reader_cannot_write_where_everybody_once_could(served, postgres):
    owner = served.ensure(DATABASE, uid := fresh(), {"name": uid})["url"]
    postgres.sql("GRANT CREATE ON SCHEMA public TO PUBLIC", owner)
    assert "permission denied" in refused(
        postgres, "CREATE TABLE mine ()", served.ensure(READER, fresh(), {"database": uid})["url"]
    )
    postgres.sql("CREATE TABLE mine ()", owner)


def test_removing_a_reader_keeps_the_tables_that_it_was_allowed_to_make(served, postgres):
    owner, spec = served.ensure(DATABASE, uid := fresh(), {"name": uid})["url"], {"database": uid}
    outputs = served.ensure(READER, reader := fresh(), spec)
    postgres.sql(f"GRANT CREATE ON SCHEMA public TO {outputs['username']}", owner)
    postgres.sql("CREATE TABLE report AS SELECT 1 AS n; GRANT SELECT ON report TO PUBLIC", outputs["url"])
    served.remove(READER, reader, spec)
    assert "not permitted to log in" in refused(postgres, "SELECT 1", outputs["url"])
    assert postgres.sql("SELECT n FROM report", owner) == "1"


def test_a_right_that_another_team_granted_does_not_block_a_removal(served, postgres):
    uid, other = fresh(), fresh()
    outputs, stranger = served.ensure(DATABASE, uid, {"name": uid}), served.ensure(DATABASE, other, {"name": other})
    postgres.sql(f"GRANT CONNECT ON DATABASE {other} TO {outputs['username']}", stranger["url"])
    served.remove(DATABASE, uid, {"name": uid})
    assert served.observe(DATABASE, uid, {"name": uid}) == "missing"
    assert "not permitted to log in" in refused(postgres, "SELECT 1", f"{outputs['url'].rpartition('/')[0]}/{other}")


@as_superuser
def test_a_renamed_database_is_neither_missing_nor_replaced_by_an_empty_one(served, postgres):
    url = served.ensure(DATABASE, uid := fresh(), spec := {"name": uid})["url"]
    postgres.sql(f"ALTER DATABASE {uid} RENAME TO {uid}_old")
    assert served.observe(DATABASE, uid, spec) == {"$drift": f"it was renamed to '{uid}_old'"}
    for action in "ensure", "remove":
        assert "rename it back" in served.failure(DATABASE, uid, spec, action=action)
    assert postgres.sql("SELECT 1", f"{url}_old") == "1"


@as_superuser
def test_an_existing_database_is_untouched_until_it_is_adopted(served, postgres):
    name, uid = fresh(), fresh()
    postgres.sql(f"CREATE ROLE {name} LOGIN PASSWORD 'throwaway'")
    for database in name, f"{name}_other":
        postgres.sql(f"CREATE DATABASE {database} OWNER {name}")
    former = postgres.url(name).replace("//postgres:", f"//{name}:")
    postgres.sql(
        """CREATE EXTENSION citext; CREATE SCHEMA app; CREATE TYPE app.size AS ENUM ('s'); CREATE SEQUENCE app.numbers;
        CREATE TABLE app."Orders" (id serial, size app.size); INSERT INTO app."Orders" DEFAULT VALUES;
        CREATE VIEW recent AS TABLE app."Orders"; CREATE FUNCTION one(int) RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE DOMAIN positive AS int; CREATE TYPE pair AS (a int); CREATE MATERIALIZED VIEW sums AS SELECT 1""",
        former,
    )
    assert "is not this resource's" in served.failure(DATABASE, uid, {"name": name})
    served.remove(DATABASE, uid, {"name": name})

    url = served.ensure(DATABASE, uid, {"name": name}, adopt=True)["url"]
    postgres.sql('ALTER TABLE app."Orders" ADD note text; DROP FUNCTION one; DROP TYPE pair; DROP DOMAIN positive', url)
    for client in url, former:
        postgres.sql('INSERT INTO app."Orders" DEFAULT VALUES', client)
    assert "must be owner" in refused(postgres, f"DROP DATABASE {name}_other", url)
    assert "another resource" in served.failure(DATABASE, fresh(), {"name": name}, adopt=True)
    assert "the server" in served.failure(DATABASE, fresh(), {"name": "postgres"}, adopt=True)

    served.remove(DATABASE, uid, {"name": name}, retain=True)
    served.remove(DATABASE, uid, {"name": name})
    again = served.ensure(DATABASE, fresh(), {"name": name}, adopt=True)["url"]
    assert postgres.sql("SELECT count(*) FROM recent", again) == "3"


@as_superuser
def test_a_kill_between_the_role_and_the_database_ends_with_one_of_each(served, postgres):
    uid, waiting = (
        fresh(),
        "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'CREATE DATABASE%' AND wait_event = 'object'",
    )
    with subprocess.Popen([require("psql"), "-XAtq", postgres.url()], stdin=-1, stdout=-1) as blocker:
        blocker.stdin.write(b"BEGIN; COMMENT ON DATABASE template0 IS NULL; SELECT 1;\n")
        blocker.stdin.flush()
        blocker.stdout.readline()
        served.send(DATABASE, item := change(uid, {"name": uid}), hold=0)
        until(lambda: postgres.sql(waiting))
        served.kill()
        served.start()
        reply = served.send(DATABASE, item, hold=0)
    assert postgres.sql("SELECT current_database()", served.finish(reply)["outputs"]["url"]) == uid
    assert made(postgres, uid) == 2


@pytest.mark.parametrize("fault", ["password", "port"])
def test_a_server_that_it_cannot_ask_is_a_failure_and_never_missing(postgres, tmp_path, fault):
    url = f"postgresql://postgres:hunter2@127.0.0.1:{postgres.port if fault == 'password' else free_port()}/postgres"
    with Served("postgres", tmp_path, JOOMIZ_POSTGRES_URL=url) as provisioner:
        for action in "ensure", "remove":
            message = provisioner.failure(DATABASE, "gone", {"name": "gone"}, action=action)
            assert {"password": "password authentication failed", "port": "Connection refused"}[fault] in message
            assert "hunter2" not in message
        assert provisioner.observe(DATABASE, "gone", {"name": "gone"}) == "unknown"
