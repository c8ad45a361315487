"""A node that has not yet noticed a migration leaves nothing behind that the new schema would lack."""

import pytest

from tests.support.cloud import resource
from tests.support.fleet import Fleet
from tests.support.governed import API, CONFIG, World
from tests.support.stored import count


@pytest.fixture
def config():
    return CONFIG


@pytest.mark.parametrize("backend", ["postgres"])
def test_an_old_node_starts_no_request_apply_or_job(
    server, operator, owner, cloud, app, device, postgres, installation
):
    world, fleet = World(server, operator, owner, cloud, app), Fleet(operator)
    file = world.manifest(resource("a"))
    owner.plan(file)
    prepared = fleet.prepare("device.read", [fleet.add(device())])
    postgres.sql("INSERT INTO migrations VALUES (9999)", installation.url)

    answers = owner.post(API, world.body()), owner.apply(file), fleet.execute(prepared)
    assert [answer.status for answer in answers] == [503, 503, 503]
    assert count(server, "requests") == count(server, "runs", "kind = 'apply'") == count(server, "fleet_jobs") == 0
