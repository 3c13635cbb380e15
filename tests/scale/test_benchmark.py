"""A GPU is seldom at hand, so the benchmark's branches for one run here, with the CPU standing in."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from eval.quality import agreement
from eval.speed import machine as bench

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")


@pytest.mark.optimised
@pytest.mark.slow
def test_a_device_agrees_with_itself_and_with_float64_and_a_wrong_one_is_caught(monkeypatch):
    cpu = jax.devices("cpu")[0]
    answers = iter([np.ones(3), np.array([1, 1.02, 1]), np.array([np.nan]), np.ones(1)])
    monkeypatch.setattr(agreement, "STREAMS", 16)
    for name in ("off", "NaN"):
        monkeypatch.setitem(agreement.CHECKS, name, (lambda: next(answers), 0.01))
    rows = agreement.agreement(cpu, cpu)
    assert len(rows) == 2 + len(agreement.CHECKS)
    assert [row["check"] for row in rows if not row["agrees"]] == ["off", "NaN"]


def test_the_crossover_is_the_first_size_at_which_the_accelerator_is_ahead(monkeypatch, capsys):
    cpu, card = SimpleNamespace(device_kind="cpu"), SimpleNamespace(device_kind="card")

    def timed(device, work):
        width = work.args[-1]
        return {"device": device.device_kind, "seconds": width / 10_000 if device is cpu else 0.5 + width / 1e6}

    monkeypatch.setattr(bench, "cpu_and_accelerator", lambda: (cpu, card))
    monkeypatch.setattr(bench, "cold_and_warm", timed)
    monkeypatch.setattr(bench, "seconds_left", lambda: 200)
    assert bench.simulation()[-1]["streams"] == 65_536
    assert "shared cores: card is faster than the CPU from 16,384 streams" in capsys.readouterr().out
    assert bench.training()[-1]["steps_a_second"] == pytest.approx(1024 * 48_000 / 0.501024)
    assert bench.pool()[-1]["instances"] == 110_000
    monkeypatch.setattr(bench, "seconds_left", lambda: 0)
    assert bench.training() == bench.pool() == []
