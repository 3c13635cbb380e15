"""The built-in policies that need no training. A new one is a decorated function, and a line here."""

from jaxsched.dispatch.policies import balancers, routers, rules
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.policies.shadow_price import shadow_price


def _by_name(*policies: Policy) -> dict[str, Policy]:
    return {policy.name: policy for policy in policies}


FIXED = _by_name(
    rules.random,
    rules.round_robin,
    rules.earliest,
    rules.suitable,
    rules.sensible,
    rules.sensible_windowed,
    rules.earliest_finish,
    rules.triage,
    shadow_price,
    rules.two_choices,
    balancers.weighted_round_robin,
    balancers.least_request,
    balancers.least_request_of_two,
    balancers.peak_ewma,
    balancers.nginx_least_conn,
    balancers.haproxy_leastconn,
    balancers.envoy_least_request,
    balancers.nginx_random_two,
    balancers.haproxy_random,
)
# Other versions of a proxy, which run only when they are named.
NEWER = _by_name(balancers.haproxy_leastconn_at_random, balancers.haproxy_random_by_rate)
# Only for replicas of a language model.
ROUTERS = _by_name(routers.least_kv, routers.least_prefill, routers.prefix_affinity)
LLM_DEFAULTS = ("random", "round-robin", "least-request", "least-request-2", *ROUTERS)
