import socket

import pytest
import trio

from joomiz.engine.fleet import instances
from joomiz.engine.refusals import Invalid
from joomiz.storage.tables.fleet_instances import INSTANCES
from tests.support.fleet import Fleet, confirmation, refusal, states
from tests.support.programs import until
from tests.support.server import Client

CONFIG = {"fleet": {"probe-seconds": 0}}
PROBING = {"fleet": {"probe-seconds": 0.1}}
sqlite_only = pytest.mark.parametrize("backend", ["sqlite"])


def health(fleet, id):
    instance = fleet.get(f"/instances/{id}").json
    return instance["capabilityStatus"], instance["freshness"]


def test_instances_are_paged_sorted_and_filtered(server, fleet, device):
    c, a = fleet.add(device(), "c", ["roof"]), fleet.add(device(password="p"), "a", ["roof", "100%"])
    b, other_b = fleet.add(device(habit="failing"), "B"), fleet.add(device(), "B")
    fleet.post(f"/instances/{c}/test-connection")
    server.skip(61)
    fleet.post(f"/instances/{a}/test-connection")
    fleet.post(f"/instances/{b}/test-connection")
    fleet.patch(c, name="c2")

    def ids(**query):
        return [instance["id"] for instance in fleet.items("/instances", **query)]

    assert ids() == [b, other_b, a, c]
    assert ids(direction="desc") == [c, a, b, other_b]
    assert ids(sort="freshness") == [a, c, b, other_b]
    assert ids(sort="status") == [b, c, a, other_b]
    assert ids(sort="updatedAt") == [a, b, other_b, c]
    assert ids(page=2, pageSize=3) == [c]
    assert ids(page=2**62) == ids(search="%") == ids(tag="roo") == []
    assert (ids(search="C2"), ids(tag="100%"), ids(freshness="stale")) == ([c], [a], [c])
    assert (ids(name="B"), ids(name="b"), ids(name="c")) == ([b, other_b], [], [])
    assert (ids(capabilityStatus="degraded"), ids(credentialConfigured="true")) == ([b], [a])
    assert ids(credentialConfigured="false", tag="roof") == [c]
    assert fleet.get("/instances", tag="roof", pageSize=1).json["page"] == {"page": 1, "pageSize": 1, "total": 2}
    for query in {"page": 0}, {"pageSize": 101}, {"sort": "origin"}, {"freshness": "null"}, {"search": "x" * 201}:
        assert fleet.get("/instances", **query).json["validation"][0]["field"] in query
    server.skip(600)
    assert health(fleet, a) == ("supported", "expired")


def test_a_change_needs_the_current_etag(fleet, device):
    path = f"/instances/{fleet.add(device())}"
    assert fleet.call("PATCH", path, {"name": "new"}).status == 428
    assert fleet.call("PATCH", path, {}, {"If-Match": '"1"'}).status == 400
    assert fleet.call("PATCH", path, {"name": "new"}, {"If-Match": '"1"'}).json["revision"] == 2
    assert fleet.call("PATCH", path, {"name": "lost"}, {"If-Match": '"1"'}).status == 412
    assert fleet.call("PATCH", path, {"name": "lost"}, {"If-Match": "*"}).status == 412
    assert fleet.get(path).json["name"] == "new"


def test_a_new_origin_gets_neither_the_password_nor_the_session(fleet, device):
    first, second, taken = device(password="p"), device(password="p"), device()
    id = fleet.add(first, tags=["kept"])
    fleet.add(taken)
    assert fleet.post(f"/instances/{id}/login").json["authenticated"]
    assert fleet.patch(id, origin=first.origin.upper() + "/").json["credentialConfigured"]
    assert (
        refusal(fleet.patch(id, origin=taken.origin)) == refusal(fleet.register(taken.origin)) == (409, "origin-taken")
    )

    second.sessions = first.sessions
    moved = fleet.patch(id, origin=second.origin, password={"action": "preserve"}).json
    assert (moved["credentialConfigured"], moved["freshness"]) == (False, "unknown")
    assert not fleet.post(f"/instances/{id}/test-connection").json["authenticated"]
    assert second.logins == 0
    assert fleet.items("/instances", tag="kept")[0]["id"] == id
    assert fleet.patch(id, origin=first.origin, password={"action": "set", "password": "p"}).json[
        "credentialConfigured"
    ]
    assert not fleet.patch(id, password={"action": "clear"}).json["credentialConfigured"]


@pytest.mark.parametrize(
    "origin",
    [
        *("", "modem", "ftp://modem", "http://", "http://modem/api", "http://modem?x", "http://modem#x"),
        *("http://user:word@modem", "http://modem:0", "http://modem:70000", "http://mo dem", "http://modem\n"),
        *("http://169.254.7.7", "http://[fe80::1]", "http://[::ffff:169.254.7.7]", "http://0.0.0.0", "http://[1.2]"),
    ],
)
def test_an_origin_is_bare_and_not_link_local(origin):
    with pytest.raises(Invalid, match=r"^origin: "):
        instances.bare_origin(origin)


def test_an_origin_has_one_spelling():
    given = "HTTP://Modem.LAN:80/", "https://[::1]:443", "http://192.168.8.1:03000"
    assert list(map(instances.bare_origin, given)) == ["http://modem.lan", "https://[::1]", "http://192.168.8.1:3000"]


@sqlite_only
def test_a_name_that_resolves_to_a_link_local_address_is_not_called(fleet, monkeypatch):
    connections = []

    async def resolve(host, port, **options):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("169.254.7.7", port))]

    async def connect(*address, **options):
        connections.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(trio.socket, "getaddrinfo", resolve)
    monkeypatch.setattr(trio, "open_tcp_stream", connect)
    id = fleet.register("http://modem.invalid").json["id"]
    assert refusal(fleet.post(f"/instances/{id}/test-connection")) == (422, "address-forbidden")
    assert connections == []


@sqlite_only
def test_bad_input_is_refused_with_its_field(fleet, device):
    origin = device().origin
    for field, value in ("name", " "), ("name", "a\nb"), ("tags", ["site:a", "site:b"]), ("tags", ["pack:none"]):
        answer = fleet.post("/instances", {"name": "modem", "origin": origin, field: value})
        assert (answer.status, answer.json["validation"][0]["field"]) == (400, field)
    assert fleet.post("/instances", {"name": "modem", "origin": origin, "port": 1}).status == 400
    assert fleet.get("/instances/none").status == fleet.get("/nothing").status == 404


def test_login_and_logout(fleet, device):
    modem = device(password="right")
    path = f"/instances/{fleet.register(modem.origin).json['id']}"

    def authenticated(action, body=None):
        return fleet.post(f"{path}/{action}", body).json["authenticated"]

    assert not authenticated("test-connection")
    assert refusal(fleet.post(f"{path}/login")) == (409, "no-password")
    assert not authenticated("login", {"password": "wrong"})
    assert authenticated("login", {"password": "right"}) and authenticated("test-connection")
    assert not fleet.get(path).json["credentialConfigured"]
    assert not authenticated("login", {"password": "wrong"})
    assert fleet.get(path).json["capabilityStatus"] == "supported"

    fleet.call("PATCH", path, {"password": {"action": "set", "password": "right"}}, {"If-Match": '"1"'})
    assert authenticated("test-connection")
    before = len(modem.sessions)
    assert not authenticated("logout") and not authenticated("test-connection")
    assert len(modem.sessions) == before - 1
    assert authenticated("login")


def test_an_expired_cookie_is_replaced_and_the_write_is_carried_out_once(fleet, device):
    modem = device(password="right")
    id = fleet.add(modem)
    for logins in 1, 1:
        assert fleet.run("roaming.set", [id], allowed=True)["status"] == "succeeded"
        assert modem.logins == logins
    modem.sessions.update(dict.fromkeys(modem.sessions, 0))
    assert fleet.run("roaming.set", [id], allowed=False)["status"] == "succeeded"
    assert (modem.logins, [body["allowed"] for _, body in modem.accepted]) == (2, [True, True, False])


@pytest.mark.parametrize("config", [PROBING])
def test_the_probe_keeps_health_true_without_raising_the_revision(fleet, device):
    well, locked, odd = device(password="right"), device(password="right"), device(habit="garbage")
    ids = fleet.add(well), fleet.register(locked.origin, password="wrong").json["id"], fleet.add(odd)
    expected = [("supported", "fresh"), ("auth-required", "unknown"), ("unsupported", "unknown")]
    until(lambda: [health(fleet, id) for id in ids] == expected)
    assert fleet.get(f"/instances/{ids[0]}/snapshot").json["data"]["model"] == "Simulated modem"
    well.habit = "failing"
    until(lambda: health(fleet, ids[0]) == ("degraded", "fresh"))
    assert "reported a failure" in fleet.get(f"/instances/{ids[0]}/snapshot").json["fault"]
    assert [instance["revision"] for instance in fleet.items("/instances")] == [1, 1, 1]
    assert (well.logins, locked.logins) == (1, 1)


@sqlite_only
@pytest.mark.parametrize("config", [PROBING])
def test_a_probe_that_breaks_takes_no_other_with_it(server, fleet, device, caplog):
    broken = fleet.add(device(password="right"))
    spoil = INSTANCES.update({"id": broken}, password=b"not sealed by this key")
    server.call(lambda services: services.database.commit([spoil]))
    until(lambda: "fleet probes failed" in caplog.text)
    well = fleet.add(device())
    until(lambda: health(fleet, well) == ("supported", "fresh"))
    server.stop()
    caplog.clear()


def test_deleting_needs_its_own_confirmation(fleet, device):
    id, other = fleet.add(device()), fleet.add(device())

    def delete(prepared, etag='"1"'):
        names = "X-Preparation-Id", "X-Confirmation-Token"
        headers = dict(zip(names, confirmation(prepared).values(), strict=True)) if prepared else {}
        return fleet.call("DELETE", f"/instances/{id}", headers=headers | ({"If-Match": etag} if etag else {}))

    prepared = fleet.prepare("instance.delete", [id])
    assert prepared.json["risk"] == "R3"
    assert (delete(prepared, None).status, delete(prepared, '"2"').status, delete(None).status) == (428, 412, 400)
    for wrong in ("instance.delete", [other]), ("instance.delete", [id, other]), ("sms.clear", [id]):
        assert refusal(delete(fleet.prepare(*wrong))) == (400, "preparation-mismatch")
    assert states(fleet.ended(delete(prepared).json["id"])) == ["succeeded"]
    assert [instance["id"] for instance in fleet.items("/instances")] == [other]
    assert len(fleet.items("/jobs", instanceId=id)) == 1


@sqlite_only
def test_operators_change_auditors_read_and_others_do_neither(server, fleet, device):
    id = fleet.add(device())
    job = fleet.run("sms.list", [id])
    auditor, owner = Fleet(server.client("the-auditor", "auditor")), Fleet(server.client("the-owner", "owner:finance"))
    for path in "/instances", "/operations", "/jobs", "/audit", f"/jobs/{job['id']}", f"/instances/{id}/snapshot":
        assert [each.get(path).status for each in (auditor, owner, Fleet(server.client()))] == [200, 403, 401]
    for path in "/instances", f"/instances/{id}/logout", "/operations/prepare", f"/jobs/{job['id']}/cancel":
        assert auditor.post(path).status == 403
    result = f"/jobs/{job['id']}/items/{job['items'][0]['id']}/result"
    assert (auditor.get(result).status, fleet.get(result).status) == (403, 200)
    assert len(fleet.items("/audit", actorId="the-auditor", outcome="denied")) == 5


@sqlite_only
def test_the_cookie_works_and_only_from_the_same_origin(server, operator, device):
    browser = Fleet(Client(server.url))
    assert browser.client.post("/login", {"token": operator.token}).status == 204
    path = f"/instances/{browser.add(device())}/test-connection"
    assert refusal(browser.call("POST", path, headers={"Origin": "http://elsewhere.invalid"})) == (403, "cross-origin")
    assert browser.call("POST", path, headers={"Origin": server.url}).status == 200


def test_a_limited_token_reaches_only_its_sites_and_environments(server, fleet, device):
    north, south, unplaced, live = (
        fleet.add(device(), tags=tags.split())
        for tags in ("site:north environment:test", "site:south environment:test", "", "site:north environment:live")
    )
    limited = Fleet(server.client("the-operator", "operator", sites=("north",), environments=("test",)))
    own, mixed = fleet.run("device.read", [north]), fleet.run("device.read", [north, south])
    assert [instance["id"] for instance in limited.items("/instances")] == [north]
    for id in south, unplaced, live:
        assert limited.get(f"/instances/{id}").status == limited.prepare("device.read", [id]).status == 404
        assert limited.post(f"/instances/{id}/logout").status == 404
    assert [job["id"] for job in limited.items("/jobs")] == [own["id"]]
    assert limited.get(f"/jobs/{mixed['id']}").status == limited.post(f"/jobs/{mixed['id']}/cancel").status == 404
    assert {event["instanceId"] for event in limited.items("/audit") if "instanceId" in event} == {north}
    assert limited.get(f"/audit/{fleet.items('/audit', instanceId=south)[0]['id']}").status == 404
    assert refusal(limited.patch(north, tags=["site:south", "environment:test"])) == (403, "out-of-scope")
    assert refusal(limited.register(device().origin)) == (403, "out-of-scope")
    assert refusal(limited.execute(fleet.prepare("device.read", [south]))) == (403, "out-of-scope")
    with limited.stream() as events:
        fleet.patch(south, name="hidden")
        fleet.patch(north, name="shown")
        assert next(filter(None, events))["instanceId"] == north
