"""runtime/hosts.py needs the coordinator's key-value store, which JAX offers only under `jax._src`."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsched

USE = """
import sys, jax
from jax._src.distributed import global_state

jax.distributed.initialize(sys.argv[1], 1, 0, coordinator_bind_address=sys.argv[1], initialization_timeout=60)
assert (global_state.process_id, global_state.num_processes) == (0, 1)
store = global_state.client
store.key_value_set_bytes("key", b"value")
assert store.blocking_key_value_get_bytes("key", 60_000) == b"value"
store.wait_at_barrier("barrier", 60_000)
store.key_value_delete("key")
try:
    store.blocking_key_value_get_bytes("key", 1)
    raise AssertionError("a deleted key was found")
except jax.errors.JaxRuntimeError as error:
    assert "DEADLINE_EXCEEDED" in str(error), error
"""


@pytest.mark.short
def test_the_key_value_store_is_where_hosts_expects_it():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    ran = subprocess.run([sys.executable, "-c", USE, address], capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, f"this JAX has changed jax._src.distributed; mend runtime/hosts.py:\n{ran.stderr}"


def test_nothing_else_uses_jax_src():
    package = Path(jaxsched.__file__).parent
    uses = [
        (path.relative_to(package).as_posix(), line.strip())
        for path in package.rglob("*.py")
        for line in path.read_text(encoding="utf-8").splitlines()
        if "jax._src" in line or "from jax import _src" in line
    ]
    assert uses == [("runtime/hosts.py", "from jax._src.distributed import global_state")]
