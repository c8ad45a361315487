"""Connecting to PostgreSQL, for storage and for the provisioner of databases."""

import psycopg
from psycopg.conninfo import conninfo_to_dict

# A host that vanishes is noticed within a minute, where the system's own patience is over two hours.
_KEEP_ALIVE = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}


def connect(url: str, name: str, seconds: int, database: str | None = None, **settings: object) -> psycopg.Connection:
    """Its placeholders are `$1` and so on. `settings` are the server's, and win over those in the URL."""
    try:
        given = conninfo_to_dict(url)
    except psycopg.Error:  # Its message may quote the password.
        raise psycopg.OperationalError("the URL is malformed, or has a parameter that libpq does not know") from None
    options = [f"-c {key}=" + str(value).replace(" ", r"\ ") for key, value in settings.items()]
    ours = {
        "options": " ".join([str(given.get("options", "")), *options]),
        "dbname": database or given.get("dbname"),
        "application_name": name,
        "connect_timeout": seconds,
        "client_encoding": "UTF8",
    }
    text = psycopg.conninfo.make_conninfo("", **(_KEEP_ALIVE | given | ours))
    return psycopg.connect(text, autocommit=True, cursor_factory=psycopg.RawCursor)


def reason(error: psycopg.Error) -> str:
    """Its first line. The others are hints, or quote a row or a statement."""
    return str(error).partition("\n")[0] or "no answer"
