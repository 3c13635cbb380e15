"""Small files that stand for the reader's own. A page starts with those that its examples name."""

import json

import numpy as np
import pandas as pd

from tests.dispatch.plain_llm import Replica, Request, serve

START = 1_740_960_000  # a midnight


def requests():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"arrival": rng.exponential(0.1, 1000).cumsum(), "length": rng.gamma(4, 0.05, 1000)})
    return table.round(4).to_csv(index=False)


def haproxy_log():
    """Two servers take turns, and each serves one request at a time."""
    rng, free, lines = np.random.default_rng(0), [0.0, 0.0], []
    for number, arrival in enumerate(rng.exponential(0.1, 2000).cumsum().round(3)):
        server = number % 2
        free[server] = max(free[server], arrival) + rng.gamma(4, 0.025)
        took, date = round(1000 * (free[server] - arrival)), pd.Timestamp(START + arrival, unit="s")
        lines.append(
            f"10.0.0.1:5000 [{date.strftime('%d/%b/%Y:%H:%M:%S.%f')[:-3]}] web pool/app{server} 0/0/0/{took}/{took} "
            f'200 512 - - ---- 1/1/1/1/0 0/0 "GET {"/health" if number == 0 else "/convert"} HTTP/1.1"\n'
        )
    return "".join(lines)


def llm_log(names=("arrival", "input_tokens", "output_tokens", "first_token", "end")):
    rng, step = np.random.default_rng(0), {"base": 0.013, "prefill_token": 4e-5, "sequence": 5e-5, "kv_token": 6e-8}
    columns = rng.exponential(0.02, 60).cumsum() + 5000, rng.integers(100, 2000, 60), rng.integers(2, 200, 60)
    served = [Request(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
    serve(served, [Replica(128, 2048, None, step)], lambda *_: 0)
    rows = [(one.arrival, one.input_tokens, one.output_tokens, one.first_token, one.end) for one in served]
    return pd.DataFrame(rows, columns=names).to_json(orient="records", lines=True)


def swf():
    rng = np.random.default_rng(0)
    columns = rng.exponential(300, 200).cumsum().astype(int), rng.integers(60, 900, 200), rng.integers(1, 9, 200)
    return "; MaxProcs: 16\n" + "".join(
        f"{number} {submit} 0 {run} {width} -1 -1 {width} {2 * run} -1 1 {number % 3 + 1} 1 -1 1 -1 -1 -1\n"
        for number, (submit, run, width) in enumerate(zip(*columns, strict=True), 1)
    )


def workflow():
    parents = {"split": [], "left": ["split"], "right": ["split"], "join": ["left", "right"]}
    tasks = [{"name": name, "parents": before, "runtimeInSeconds": len(name)} for name, before in parents.items()]
    return json.dumps({"workflow": {"tasks": tasks}})


def cluster():
    spec = {"containers": [{"name": "web", "resources": {"requests": {"cpu": "1", "memory": "1Gi"}}}]}
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"web-{n}"}, "spec": spec} for n in range(5)]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})


def junit():
    cases = "".join(f'<testcase classname="tests.test_shop" name="test_{n}" time="{n + 1}"/>' for n in range(10))
    return f"<testsuite>{cases}</testsuite>"


FEATURES = np.random.default_rng(0).random((40, 2)).round(3)
COSTS = (1 + np.c_[FEATURES[:, 0], 1 - FEATURES[:, 0]]).round(3)


def by_instance(values, columns):
    return pd.DataFrame(values, [f"case{n}" for n in range(len(values))], columns).to_csv(index_label="instance")


def arff(attributes, rows):
    header = "".join(f"@attribute {each}\n" for each in ("instance_id string", "repetition numeric", *attributes))
    return f"@relation runs\n{header}@data\n" + "".join(f"case{n},1,{row}\n" for n, row in rows)


def aslib():
    runs = [(n, f"{name},{row[i]},ok") for n, row in enumerate(COSTS) for i, name in enumerate(("exact", "quick"))]
    return {
        "description.txt": "performance_measures: [seconds]\nperformance_type: [runtime]\nmaximize: [false]\n"
        "algorithm_cutoff_time: 100\ndefault_steps: [all]\nfeature_steps:\n  all: {provides: [density, size]}\n",
        "algorithm_runs.arff": arff(("algorithm string", "seconds numeric", "runstatus {ok, timeout}"), runs),
        "feature_values.arff": arff(
            ("density numeric", "size numeric"), [(n, f"{a},{b}") for n, (a, b) in enumerate(FEATURES)]
        ),
        "cv.arff": arff(("fold numeric",), [(n, n % 2 + 1) for n in range(len(COSTS))]),
    }


def fleet():
    return '[[group]]\ncount = 4\nslots = 4\ndiscipline = "shared"\n'


# By name, a function that gives the file's text, or for a folder the text of each file.
INPUTS = {
    "requests.csv": requests,
    "haproxy.log": haproxy_log,
    "fleet.toml": fleet,
    "web.toml": fleet,
    "server.toml": lambda: '[[group]]\ncount = 1\ndiscipline = "llm"\nslots = 128\nbatch_tokens = 2048\n',
    "vllm.jsonl": llm_log,
    "vllm-rtxpro6000-llama-8b.jsonl": lambda: llm_log(
        ("queued_ts", "input_toks", "output_toks", "first_token_ts", "last_token_ts")
    ),
    "cluster.swf": swf,
    "montage.json": workflow,
    "tasks.csv": lambda: "task,size\n" + "".join(f"task{n},{10 + 7 * n % 23}\n" for n in range(20)),
    "junit.xml": junit,
    ".test_durations": lambda: json.dumps({f"test_shop.py::test_{n}": 1 + n % 2 * 2 for n in range(8)}),
    "tests.txt": lambda: "".join(f"test_shop.py::test_{n}\n" for n in range(12)),
    "cluster.json": cluster,
    "types.csv": lambda: "name,price,cpu,memory\nsmall,0.1,2,8Gi\nlarge,0.35,8,32Gi\n",
    "features.csv": lambda: by_instance(np.c_[FEATURES, np.arange(40) % 2 + 1], ["density", "size", "fold"]),
    "costs.csv": lambda: by_instance(COSTS, ["exact", "quick"]),
    "SAT11-HAND": aslib,
    "aslib_data/SAT11-HAND": aslib,
}


def write_inputs(text, folder):
    """Write the inputs that `text` names."""
    for name in filter(text.__contains__, INPUTS):
        made = INPUTS[name]()
        for path, content in made.items() if isinstance(made, dict) else [("", made)]:
            (folder / name / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / name / path).write_text(content)
