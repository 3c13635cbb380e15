"""Recovering work from response times, against logs that SimPy and a plain loop made."""

import numpy as np
import pandas as pd
import pytest
import simpy
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.dispatch.analysis.work import Service, recover

pytestmark = pytest.mark.filterwarnings("error::jaxsched.InputWarning")


def fifo_ends(arrival, work, workers):
    env, ends = simpy.Environment(), np.zeros(len(work))
    server = simpy.Resource(env, workers)

    def request(i):
        yield env.timeout(arrival[i])
        with server.request() as turn:
            yield turn
            yield env.timeout(work[i])
        ends[i] = env.now

    for i in range(len(work)):
        env.process(request(i))
    env.run()
    return ends


def shared_ends(arrival, work, cores, workers=None):
    ends, left, now = np.zeros(len(work)), {}, 0.0
    for i, until in enumerate([*arrival, np.inf]):
        while left and now < until:
            running = list(left)[:workers]
            speed, first = min(1, cores / len(running)), min(running, key=left.get)
            done = min(left[first], (until - now) * speed)
            now = until if done < left[first] else now + done / speed
            left |= {job: left[job] - done for job in running}
            if left[first] <= 0:
                ends[first] = now
                del left[first]
        if i < len(work):
            now, left[i] = until, work[i]
    return ends


def ends_under(service, arrival, work):
    if service.cores:
        return shared_ends(arrival, work, service.cores, service.workers)
    return fifo_ends(arrival, work, service.workers) if service.workers else arrival + work


def served(services, load=0.75, jobs=3000, capacity=None, seed=0):
    """A log in whole milliseconds, with the true `work` beside it. Servers are drawn in proportion to their size."""
    rng = np.random.default_rng(seed)
    sizes = np.array([capacity or each.cores or each.workers for each in services])
    arrival, work = rng.exponential(0.2 / load / sizes.sum(), jobs).cumsum(), rng.gamma(2, 0.1, jobs)
    server, end = rng.choice(len(sizes), jobs, p=sizes / sizes.sum()), np.zeros(jobs)
    for i, service in enumerate(services):
        end[server == i] = ends_under(service, arrival[server == i], work[server == i])
    times = pd.DataFrame({"arrival": arrival, "response": end - arrival, "work": work}).round(3)
    return times.assign(server=[f"s{i + 9}" for i in server])


def text(log):
    return log.to_csv(index=False, float_format="%.3f")


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 40)), min_size=1, max_size=25),
    st.sampled_from([Service(1), Service(3), Service(None, 1), Service(None, 2), Service(4, 2)]),
)
def test_exact_times_give_the_exact_work(jobs, service):
    gaps, work = np.array(jobs).T / 7
    arrival = (gaps + 0.001).cumsum()
    found = recover(arrival, ends_under(service, arrival, work), service)
    np.testing.assert_allclose(found.work, work, atol=1e-7)


@pytest.mark.parametrize(
    ("services", "groups"),
    [
        ([Service(1)] * 3, [js.Group(3)]),
        ([Service(6)] * 2, [js.Group(2, slots=6)]),
        ([Service(None, 1)] * 2, [js.Group(2, discipline="shared")]),
        ([Service(None, 3)], [js.Group(1, slots=3, discipline="shared")]),
        ([Service(4, 2)], [js.Group(1, slots=2, discipline="shared", max_jobs=4)]),
        ([Service(1), Service(3), Service(3)], [js.Group(1), js.Group(2, slots=3)]),
    ],
)
def test_the_servers_and_the_work_are_inferred(read, services, groups):
    trace = read(text(log := served(services)))
    assert trace.served_by == js.Fleet(groups)
    assert log["response"].mean() > 1.15 * log["work"].mean()
    assert trace.mean_length == pytest.approx(log["work"].mean(), rel=0.002)
    assert np.mean(np.abs(trace.length - log["work"]) < 0.003) > 0.97


def test_a_log_without_queueing_keeps_its_times(read):
    log = served([Service()] * 2, capacity=8)
    for columns in log, log.drop(columns="server"):
        np.testing.assert_allclose(read(text(columns)).length, log["work"], atol=0.0011)
    assert 8 <= read(text(log)).served_by.most_slots <= 12  # A server holds 6 on average.


def test_a_start_and_an_end_serve_as_a_response(read):
    log = served([Service(1)] * 2, jobs=300)
    log = log.assign(start=log["arrival"], end=log["arrival"] + log["response"])[["start", "end", "server", "work"]]
    np.testing.assert_allclose(read(text(log)).length, log["work"], atol=0.003)


def test_rows_that_are_left_out_still_held_their_servers(read):
    log = served([Service(1)] * 2, jobs=600).assign(path=["/a", "/b"] * 300)
    np.testing.assert_allclose(read(text(log), where=["path=/a"]).length, log["work"][::2], atol=0.003)


def test_the_services_behind_one_proxy_are_not_pooled(read):
    log = served([Service(1)] * 4, jobs=800)
    log["backend"] = np.where(log["server"] == "s9", "files", "shop")
    with pytest.raises(js.InputError, match=r"several services \(shop, files\).*--where backend=NAME"):
        read(text(log))
    assert read(text(log), where=["backend=shop"]).served_by.machines == 3
    assert read(text(log), "a.csv", {"server": "server"}).served_by.machines == 4


def test_the_user_may_state_the_fleet(read):
    log = "arrival,response,server\n0,1,s10\n0,3,s10\n0,4,s9\n0,4,s9\n"
    assert read(log, served_by="2").length.tolist()[:2] == [1, 2]
    assert read(log, served_by="none").length.tolist() == [1, 3, 4, 4]
    unlike = js.Fleet([js.Group(1, discipline="shared"), js.Group(1, speed=2)])
    assert read(log, served_by=unlike).length.tolist() == [2, 4, 2, 2]
    assert read("arrival,length\n0,1\n0,3\n", served_by="1").length.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda log: log.drop(columns="server"), {}, "shows queueing.*names no server.*--served-by none"),
        (lambda log: log.drop(columns="server"), {"served_by": "2"}, "names no server"),
        (
            lambda log: log.assign(arrival=log["arrival"].astype(int) + 1712476800),
            {},
            r"queueing.*steps of 1 s.*\$msec",
        ),
        (lambda log: log.assign(server="all"), {"served_by": "1"}, "does not fit --served-by"),
        (
            lambda log: log[["arrival", "response"]].set_axis(["arrival", "latency"], axis=1),
            {"columns": {"length": "latency"}},
            "queueing",
        ),
    ],
)
def test_queueing_that_cannot_be_undone_is_refused(read, change, options, cause):
    with pytest.raises(js.InputError, match=cause):
        read(text(change(served([Service(1)] * 2))), **options)


def test_cores_that_are_never_idle_cannot_be_counted(read):
    log = served([Service(None, 2)], load=1.2, jobs=1500)
    with pytest.raises(js.InputError, match="cannot tell how many cores.*--served-by"):
        read(text(log))
    stated = js.Fleet([js.Group(1, slots=2, discipline="shared")])
    np.testing.assert_allclose(read(text(log), served_by=stated).length, log["work"], atol=0.003)


@pytest.mark.parametrize("seed", [5, 6], ids=["five cores are likeliest", "three cores are likeliest"])
def test_a_short_log_that_fits_several_numbers_of_cores_is_refused(read, seed):
    with pytest.raises(js.InputError, match="cannot tell how many cores.*--served-by"):
        read(text(served([Service(None, 4)], load=0.95, jobs=250, seed=seed)))


@pytest.mark.parametrize("seed", range(5))
def test_a_short_log_without_servers_does_not_hide_its_queues(read, seed):
    log = served([Service(1)] * 4, jobs=40, seed=seed).drop(columns="server")
    with pytest.raises(js.InputError, match="queueing.*names no server"):
        read(text(log))


def test_a_load_test_with_a_fixed_number_of_users_does_not_hide_its_queue(read):
    """Eight users take turns at one worker, so each response holds the work of eight requests."""
    end = np.random.default_rng(0).gamma(2, 0.1, 3000).cumsum().round(3)
    log = pd.DataFrame({"arrival": end[:-8], "response": end[8:] - end[:-8]})
    with pytest.raises(js.InputError, match="queueing.*names no server"):
        read(text(log))


@pytest.mark.parametrize("service", [Service(2), Service(None, 1)])
def test_timeouts_do_not_hide_the_service(read, service):
    log = served([service] * 2)
    trace = read(text(log.assign(response=log["response"].clip(upper=log["response"].quantile(0.95)))))
    assert trace.mean_length == pytest.approx(log["work"].mean(), rel=0.03)


def test_a_slow_dependency_is_not_taken_for_shared_cores(read):
    log = served([Service()] * 2, capacity=8, jobs=6000)
    log["response"] *= np.where(log["arrival"] % 50 < 15, 1.5, 1)
    np.testing.assert_allclose(read(text(log)).length, log["response"], atol=0.001)


def test_commands_replay_the_logs_fleet_and_size_machines_like_its_own(cli, saved):
    log = served([Service(2)] * 3, jobs=6000)
    ran = cli("size", saved(text(log)), "--slo", "p99=1", "--policy", "round-robin", "--json")
    truth = js.size("p99=1", "round-robin", js.Trace.of(log["arrival"], log["work"]), js.Fleet([js.Group(1, slots=2)]))
    assert ran.results[0]["machines"] == truth.rows[0]["machines"]
    assert "Replayed on the log's 3 servers under random: p50" in ran.err
    replay = js.replay_log(js.read_trace(saved(text(log)))).origin["replay"]["p50"]
    assert replay["logged"] == log["response"].median() == pytest.approx(replay["replayed"], rel=0.1)


@pytest.mark.parametrize("status", ["status", "response_code", "DownstreamStatus"])
def test_requests_that_a_named_server_turned_away_are_not_quick_jobs(read, status):
    log = served([Service(1)] * 2, jobs=600).assign(**{status: 200})
    shed = log[::5].assign(**{"arrival": log["arrival"][::5] + 0.01, "response": 0.001, status: 503})
    content = text(pd.concat([log, shed]).sort_values("arrival", kind="stable"))
    with pytest.raises(js.InputError, match=f"no server took 17%.*--where {status}!=503"):
        read(content)
    np.testing.assert_allclose(read(content, where=[f"{status}!=503"]).length, log["work"], atol=0.003)
