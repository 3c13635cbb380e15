"""The benchmark against real proxies runs, and HAProxy's ring is as modelled. Nothing here depends on timing."""

from contextlib import ExitStack, closing
from http.client import HTTPConnection

import numpy as np
import pandas as pd
import pytest

import jaxsched as js
from eval.proxies import predict
from eval.proxies.measure import measure
from eval.proxies.servers import Servers, program
from eval.proxies.setups import ONE_WORKER, Service, Setup, requests


def needs(proxy):
    return pytest.mark.skipif(not program(proxy), reason=f"{proxy} is not installed")


@pytest.mark.slow
@needs("haproxy")
def test_haproxy_gives_idle_equal_servers_the_uneven_shares_that_its_policy_does(tmp_path):
    count, setup = 5000, Setup(ONE_WORKER, 4, "haproxy", "random(2)")
    with ExitStack() as stack:
        servers = Servers(setup, tmp_path, stack)
        connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", servers.port)))
        for _ in range(count):
            connection.request("GET", "/0")
            connection.getresponse().read()
    real = np.array([(tmp_path / "proxy.log").read_text().count(f"/machine{i} ") for i in range(4)]) / count
    trace = js.Trace.of(np.arange(count), np.full(count, 0.5))
    chosen = js.compare(setup.policy, trace, js.Fleet.of(4), streams=8, records=True).table("jobs")["machine"]
    np.testing.assert_allclose(real, np.bincount(chosen) / len(chosen), atol=0.033)  # five standard errors
    assert real.max() - real.min() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("proxy", [pytest.param(name, marks=needs(name)) for name in ("haproxy", "nginx")])
def test_the_work_is_recovered_from_a_real_proxys_stock_log(proxy, tmp_path):
    """The servers are overloaded fourfold. A slow machine only adds to the work, and never makes two jobs overlap."""
    service = Service("overloaded", (1,), 0.04, rate=200)
    setup = Setup(service, 2, proxy, "roundrobin" if proxy == "haproxy" else "")
    measure([setup], 0.4, 0, tmp_path)
    trace, (_, asked) = js.read_trace(tmp_path / setup.name / "proxy.log", served_by="2"), requests(service, 0.4, 0)
    assert (trace.jobs, trace.skipped) == (len(asked), 0)
    span = (trace.arrival + trace.measured_response).max()
    assert 0.97 * asked.sum() <= trace.length.sum() <= 2 * span + 0.01
    assert predict.measured(setup, tmp_path)[0] >= np.median(asked) - 0.001


def test_the_summary_counts_the_errors_within_the_aim():
    table = pd.DataFrame({"service": "a", "error": [0.05, -0.2], "error_of_another": [3, 0.5]})
    assert predict.summary(table).endswith("| a | 1 of 2; worst -20% | 0 of 2; worst +300% |")
