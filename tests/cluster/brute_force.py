"""Small random clusters as Kubernetes' objects, and their optimum by trying every placement. It imports no jaxsched."""

import random
from collections import Counter
from itertools import product

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def random_cluster(seed, most_pods=6):
    draw = random.Random(seed)

    def some(chance, value):
        return value if draw.random() < chance else None

    zones = ["a", "b", "c"][: draw.choice([2, 2, 3])]
    types = [
        {
            "name": f"t{number}",
            "price": (cpu := draw.choice([3, 4, 6, 10])) * draw.randint(6, 12),
            "cpu": cpu,
            "memory": draw.choice([4, 8, 16]),
            "max_pods": draw.choice([3, 4, 20]),
            "max_nodes": some(0.25, draw.randint(1, 2)),
            "zone": some(0.15, draw.choice(zones)),
            "pool": draw.choice("xy"),
            "tainted": number and draw.random() < 0.3,
        }
        for number in range(3)
    ]
    apps, left = [], most_pods
    while left and len(apps) < 3:
        name, replicas = f"app{len(apps)}", draw.randint(1, min(left, 4))
        left -= replicas
        spreads = [
            {
                "key": key,
                "app": draw.choice([name] * 4 + [None]),  # None selects every app
                "skew": draw.choice([1, 1, 2]),
                "min_domains": draw.choice([1, 1, 3]),
                "affinity": draw.choice(["Honor", "Honor", "Ignore"]),
                "taints": draw.choice(["Honor", "Ignore"]),
            }
            for key in (HOST, ZONE)
            if draw.random() < 0.35
        ]
        apps.append(
            {
                "name": name,
                "replicas": replicas,
                "cpu": draw.choice([0.5, 1, 1.5, 2]),
                "memory": draw.randint(1, 3),
                "pool": some(0.2, types[0]["pool"]),
                "not_zone": some(0.15, draw.choice(zones)),
                "tolerates": draw.random() < 0.5,
                "avoids": some(0.3, f"app{draw.randrange(3)}"),
                "alone_in_zone": replicas <= 3 and draw.random() < 0.1,
                "port": some(0.15, 80),
                "spreads": spreads,
            }
        )
    daemon = {"name": "agent", "cpu": 0.5, "memory": 1, "pool": some(0.4, "x"), "tolerates": draw.random() < 0.5}
    cluster = {"zones": zones, "types": types, "apps": apps, "daemon": some(0.6, daemon)}
    for app in apps:
        app["disk_zone"] = some(0.15, draw.choice(zones))
    return cluster


def _template(app):
    def selector(name):
        return {"matchLabels": {"app": name} if name else {"tier": "app"}}

    requests = {"cpu": app["cpu"], "memory": f"{app['memory']}Gi"}
    ports = [{"containerPort": 8080, "hostPort": app.get("port")}]
    avoided = [(HOST, app.get("avoids")), (ZONE, app.get("alone_in_zone") and app["name"])]
    zone_term = {"matchExpressions": [{"key": ZONE, "operator": "NotIn", "values": [app.get("not_zone")]}]}
    spec = {
        "containers": [{"name": "main", "resources": {"requests": requests}, "ports": ports}],
        "volumes": [{"persistentVolumeClaim": {"claimName": app["name"]}}],
        "nodeSelector": app["pool"] and {"pool": app["pool"]},
        "tolerations": [{"key": "special", "operator": "Exists"}] * app["tolerates"],
        "affinity": {
            "nodeAffinity": app.get("not_zone") and {REQUIRED: {"nodeSelectorTerms": [zone_term]}},
            "podAntiAffinity": {REQUIRED: [{"topologyKey": k, "labelSelector": selector(n)} for k, n in avoided if n]},
        },
        "topologySpreadConstraints": [
            {
                "topologyKey": each["key"],
                "labelSelector": selector(each["app"]),
                "maxSkew": each["skew"],
                "minDomains": each["min_domains"],
                "whenUnsatisfiable": "DoNotSchedule",
                "nodeAffinityPolicy": each["affinity"],
                "nodeTaintsPolicy": each["taints"],
            }
            for each in app.get("spreads", [])
        ],
    }
    return {"metadata": {"labels": {"app": app["name"], "tier": "app" if "replicas" in app else "node"}}, "spec": spec}


def _volume(app):
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [app["disk_zone"]]}]}
    claim, affinity = {"namespace": "default", "name": app["name"]}, {"required": {"nodeSelectorTerms": [term]}}
    return {"kind": "PersistentVolume", "spec": {"claimRef": claim, "nodeAffinity": affinity}}


def objects(cluster):
    return [_volume(app) for app in cluster["apps"] if app["disk_zone"]] + [
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment" if "replicas" in app else "DaemonSet",
            "metadata": {"name": app["name"]},
            "spec": {"replicas": app.get("replicas"), "template": _template(app)},
        }
        for app in filter(None, [*cluster["apps"], cluster["daemon"]])
    ]


def type_table(cluster):
    rows = (
        f"{t['name']},{t['price']},{t['cpu']},{t['memory']}Gi,{t['max_pods']},{t['max_nodes'] or ''},{t['zone'] or ''},"
        f"pool={t['pool']},{'special=yes:NoSchedule' if t['tainted'] else ''}\n"
        for t in cluster["types"]
    )
    return "name,price,cpu,memory,max_pods,max_nodes,zone,labels,taints\n" + "".join(rows)


def _places(cluster):
    return [
        (kind, zone) for kind in cluster["types"] for zone in ([kind["zone"]] if kind["zone"] else cluster["zones"])
    ]


def _selects(app, kind, zone):
    return app["pool"] in (None, kind["pool"]) and app.get("not_zone") != zone


def _tolerates(app, kind):
    return app["tolerates"] or not kind["tainted"]


def _node_holds(cluster, kind, zone, pods):
    daemon = cluster["daemon"]
    everyone = [*pods, *([daemon] if daemon and _selects(daemon, kind, zone) and _tolerates(daemon, kind) else [])]
    return (
        all(sum(pod[resource] for pod in everyone) <= kind[resource] for resource in ("cpu", "memory"))
        and len(everyone) <= kind["max_pods"]
        and all(_selects(pod, kind, zone) and _tolerates(pod, kind) for pod in pods)
        and all(pod["disk_zone"] in (None, zone) for pod in pods)
        and sum(bool(pod["port"]) for pod in pods) <= 1
        and not any(a["avoids"] == b["name"] for i, a in enumerate(pods) for j, b in enumerate(pods) if i != j)
    )


def _spread_holds(cluster, nodes, app, spread):
    def counted(kind, zone):
        selected = spread["affinity"] == "Ignore" or _selects(app, kind, zone)
        return selected and (spread["taints"] == "Ignore" or _tolerates(app, kind))

    counts = {zone: 0 for kind, zone in _places(cluster) if counted(kind, zone) and spread["key"] == ZONE}
    for number, (kind, zone, pods) in enumerate(nodes):
        if counted(kind, zone):
            domain = zone if spread["key"] == ZONE else number
            counts[domain] = counts.get(domain, 0) + sum(spread["app"] in (None, pod["name"]) for pod in pods)
    least = min(counts.values()) if len(counts) >= spread["min_domains"] else 0
    return max(counts.values(), default=0) - least <= spread["skew"]


def is_valid(cluster, nodes):
    """`nodes` are triples of a type, a zone and the apps of the pods."""
    used = Counter(kind["name"] for kind, _, _ in nodes)
    apps = {pod["name"]: pod for _, _, pods in nodes for pod in pods}.values()
    alone = Counter((zone, pod["name"]) for _, zone, pods in nodes for pod in pods if pod["alone_in_zone"])
    return (
        all(used[kind["name"]] <= (kind["max_nodes"] or 10**6) for kind in cluster["types"])
        and max(alone.values(), default=1) == 1
        and all(_spread_holds(cluster, nodes, app, spread) for app in apps for spread in app["spreads"])
        and all(_node_holds(cluster, *node) for node in nodes)
    )


def _partitions(items):
    if not items:
        yield []
        return
    for rest in _partitions(items[1:]):
        yield [[items[0]], *rest]
        for i in range(len(rest)):
            yield [*rest[:i], [items[0], *rest[i]], *rest[i + 1 :]]


def optimum(cluster):
    """The least cost, or None if there is no mix; and the apps that fit no node, which the cost leaves out."""
    places, apps = _places(cluster), cluster["apps"]
    homeless = [app["name"] for app in apps if not any(_node_holds(cluster, *place, [app]) for place in places)]
    pods = [i for i, app in enumerate(apps) if app["name"] not in homeless for _ in range(app["replicas"])]
    best = None
    for parts in {tuple(sorted(map(tuple, parts))) for parts in _partitions(pods)} if pods else ():
        groups = [[apps[i] for i in part] for part in parts]
        choices = [[(*place, group) for place in places if _node_holds(cluster, *place, group)] for group in groups]
        for nodes in product(*choices):
            cost = sum(kind["price"] for kind, _, _ in nodes)
            if (best is None or cost < best) and is_valid(cluster, nodes):
                best = cost
    return best, homeless
