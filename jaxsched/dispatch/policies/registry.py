"""The built-in policies that need no training, by name. A new one is a function and an entry here."""

from functools import partial

from jaxsched.dispatch.policies import balancers, routers, rules
from jaxsched.dispatch.policies.policy import Policy

Rule = partial(Policy, ignores_padding=True)
Blind = partial(Rule, real_balancer=True)  # it needs no job's length, so a real load balancer can run it
Balancer = partial(Blind, tracks_jobs=True)

_FIXED = [
    Blind(rules.random, name="random", sees="nothing", picks="Any machine, at random."),
    Blind(rules.round_robin, rules.first_turn, name="round-robin", sees="nothing", picks="Each machine in turn."),
    Rule(rules.earliest, name="earliest", sees="backlogs", picks="The machine that will be free first."),
    Rule(
        rules.suitable,
        name="suitable",
        sees="backlogs, types",
        picks="The machine of the job's own type that will be free first.",
    ),
    Rule(
        rules.sensible,
        rules.zeros,
        name="sensible",
        sees="responses, at dispatch",
        picks="At random, favouring machines that answer fast.",
    ),
    Rule(
        rules.sensible_windowed,
        rules.first_window,
        name="sensible-windowed",
        sees="responses, at dispatch",
        picks="At random, favouring machines that answered fast in the last seconds.",
    ),
    Rule(
        rules.earliest_finish,
        name="earliest-finish",
        sees="backlogs, lengths",
        picks="The machine where the job would finish first.",
    ),
    Rule(
        rules.triage,
        name="triage",
        sees="backlogs, lengths, deadlines",
        picks="Where the job would finish first, but a job that will be late anyway is kept out of the way.",
    ),
    Rule(
        rules.two_choices,
        name="two-choices",
        sees="two backlogs",
        picks="Of two machines drawn at random, the one that will be free sooner.",
    ),
    Blind(
        balancers.weighted_round_robin,
        rules.zeros,
        name="weighted-round-robin",
        sees="speeds, slots",
        picks="Each machine in turn, with more turns for larger machines.",
    ),
    Balancer(
        balancers.least_request,
        rules.first_turn,
        name="least-request",
        sees="counts",
        picks="The machine with the fewest unfinished jobs, and the fastest of idle ones.",
    ),
    Balancer(
        balancers.least_request_of_two,
        name="least-request-2",
        sees="two counts",
        picks="Of two machines drawn at random, the one with fewer unfinished jobs.",
    ),
    Balancer(
        balancers.peak_ewma,
        balancers.no_latencies,
        name="peak-ewma",
        sees="two counts, past responses",
        picks="Of two machines drawn at random, the one that is less busy and has lately answered faster.",
    ),
    Balancer(
        balancers.nginx_least_conn,
        rules.zeros,
        name="nginx-least-conn",
        sees="counts, weights",
        picks="The machine with the fewest unfinished jobs for its size, as nginx does it.",
    ),
    Balancer(
        balancers.haproxy_leastconn,
        balancers.no_history,
        name="haproxy-leastconn",
        sees="counts, weights",
        picks="An idle machine, or else the least busy one for its size, as HAProxy does it.",
    ),
    Balancer(
        balancers.envoy_least_request,
        balancers.no_schedule,
        name="envoy-least-request",
        panic_threshold=0.5,
        sees="counts, weights",
        picks="The less busy of two random machines, or turns by size and load, as Envoy does it.",
    ),
    Balancer(
        balancers.nginx_random_two,
        name="nginx-random-two",
        sees="two counts, weights",
        picks="The less busy of two machines drawn by their size, as nginx does it.",
    ),
    Balancer(
        balancers.haproxy_random,
        name="haproxy-random",
        draws_full=True,
        sees="two counts, weights",
        picks="The less busy of two machines drawn by their size, which may be one twice, as HAProxy does it.",
    ),
]
FIXED = {policy.name: policy for policy in _FIXED}

_NEWER = [
    Balancer(
        balancers.haproxy_leastconn_at_random,
        name="haproxy-3.2-leastconn",
        sees="counts, weights",
        picks="An idle machine, or else the least busy one for its size, with ties by chance, as HAProxy 3.2 does.",
    ),
    Balancer(
        balancers.haproxy_random_by_rate,
        balancers.no_requests,
        name="haproxy-3.4-random",
        draws_full=True,
        sees="two counts, weights",
        picks="The less busy of two machines drawn by their size, or else the less used lately, as HAProxy 3.4 does.",
    ),
]
NEWER = {policy.name: policy for policy in _NEWER}  # other versions of a proxy, which run only when they are named

_ROUTERS = [
    Balancer(
        routers.least_kv,
        name="least-kv",
        sees="KV in use, counts",
        picks="The machine whose cache of tokens is least full.",
    ),
    Balancer(
        routers.least_prefill,
        name="least-prefill",
        sees="tokens to prefill, cached prefixes, counts",
        picks="The machine with the fewest prompt tokens to read before it can answer this request.",
    ),
    Balancer(
        routers.prefix_affinity,
        name="prefix-affinity",
        sees="tokens to prefill, cached prefixes, counts",
        picks="The machine that has most of this prompt cached, unless its load costs more than that saves.",
    ),
]
ROUTERS = {policy.name: policy for policy in _ROUTERS}  # only for replicas of a language model
LLM_DEFAULTS = ("random", "round-robin", "least-request", "least-request-2", *ROUTERS)
