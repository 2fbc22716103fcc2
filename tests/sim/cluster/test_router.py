from kvplan.sim.cluster.router import Router
from tests.sim.cluster.setups import request

PLAIN = request(1000, 10)


def sharing(run, tokens=800):
    return request(1000, 10, prefix=((run, tokens),))


def test_round_robin_takes_replicas_then_ranks_in_turn():
    router = Router("round_robin", 2, 2)
    assert [router.route(PLAIN) for _ in range(5)] == [0, 2, 1, 3, 0]


def test_least_loaded_refills_the_replica_that_finished():
    router = Router("least_loaded", 3, 1)
    assert [router.route(PLAIN) for _ in range(3)] == [0, 1, 2]
    router.release(1)
    assert router.route(PLAIN) == 1


def test_prefix_affinity_keeps_a_prefix_on_its_rank():
    router = Router("prefix_affinity", 2, 2)
    assert [router.route(sharing(run)) for run in (7, 8, 9, 8, 7, 9)] == [0, 1, 2, 1, 0, 2]


def test_prefix_affinity_ignores_a_short_match():
    router = Router("prefix_affinity", 2, 1)
    assert [router.route(sharing(7, tokens=50)) for _ in range(2)] == [0, 1]


def test_one_hot_prefix_still_spreads():
    router = Router("prefix_affinity", 4, 1)
    ranks = [router.route(sharing(7)) for _ in range(400)]
    assert all(90 <= ranks.count(rank) <= 110 for rank in range(4))
