"""The proxies' configurations. Their logs hold nothing that the backends report."""

from collections.abc import Sequence

from eval.proxies.setups import CHECK_SECONDS, FAIL_TIMEOUT, FAILED_CHECKS, Setup

COMBINED = '$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "-" "-"'


def haproxy(setup: Setup, port: int, backend_ports: Sequence[int]) -> str:
    check = f" check inter {CHECK_SECONDS * 1000:.0f}ms fall {FAILED_CHECKS} rise 1" * setup.killed
    servers = "\n    ".join(
        f"server machine{i} 127.0.0.1:{own} weight {slots}{check}" + f" maxconn {slots}" * setup.service.maxconn
        for i, (own, slots) in enumerate(zip(backend_ports, setup.slots, strict=True))
    )
    return f"""\
global
    nbthread 1
    maxconn 1000
    log stdout format raw local0 info info
listen benchmark
    mode http
    bind 127.0.0.1:{port}
    timeout connect 5s
    timeout client 1h
    timeout server 1m
    timeout queue 1m
    log global
    option dontlognull
    option httplog
    http-reuse always
    retries {setup.retries}
    retry-on conn-failure empty-response
    option redispatch 1
    balance {setup.balance}
    {servers}
"""


def nginx(setup: Setup, port: int, backend_ports: Sequence[int]) -> str:
    servers = "\n        ".join(
        f"server 127.0.0.1:{own} weight={slots} max_fails=1 fail_timeout={FAIL_TIMEOUT}s;"
        for own, slots in zip(backend_ports, setup.slots, strict=True)
    )
    temporary = " ".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"""\
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 2000; }}
http {{
    {temporary}
    log_format timed '{COMBINED} $request_time $msec $upstream_addr';
    access_log proxy.log timed;
    keepalive_requests 1000000;
    keepalive_timeout 1h;
    upstream machines {{
        {setup.balance and setup.balance + ";"}
        {servers}
        keepalive 256;
        keepalive_requests 1000000;
    }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://machines;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_next_upstream_tries {setup.retries + 1};
        }}
    }}
}}
"""
