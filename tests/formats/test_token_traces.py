import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js

CLEAN = "arrival,input_tokens,output_tokens,hash_ids\n0,1025,3,7 8 9\n2,1200,1,7 8 5\n1,600,20,7 4\n"
ROWS = [
    {"arrival": 0, "input_tokens": 1025, "output_tokens": 3, "hash_ids": [7, 8, 9]},
    {"arrival": 2, "input_tokens": 1200, "output_tokens": 1, "hash_ids": [7, 8, 5]},
    {"arrival": 1, "input_tokens": 600, "output_tokens": 20, "hash_ids": [7, 4]},
]
SAVED = {
    "clean.csv": CLEAN,
    "pandas.csv": pd.DataFrame(ROWS).to_csv(),
    "excel.csv": "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n").replace("input_tokens", "Input Tokens"),
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)),
    "table.parquet": pd.DataFrame(ROWS).to_parquet(),
}
HEADER = "arrival,input_tokens,output_tokens"


@pytest.mark.parametrize("name", SAVED)
def test_a_log_of_requests_reads_alike_however_it_was_saved(read, name):
    trace = read(SAVED[name], name)
    assert trace.arrival.tolist() == [0, 1, 2]
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([1025, 600, 1200], [3, 20, 1])
    assert trace.prefixes.tokens().tolist() == [1024, 512, 1024]
    assert trace.part(1, 3).input_tokens.tolist() == [600, 1200]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER}\n0,10.5,3\n", "not a whole number of tokens"),
        (f"{HEADER}\n0,99999999,3\n", "over the limit"),
        ("arrival,input_tokens\n0,10\n", "output_tokens"),
        (f"{HEADER},hash_ids\n0,32,3,1 2\n", "--block-tokens"),
        (f"{HEADER},hash_ids\n0,9000,3,[1 2 ... 9]\n", "cut short"),
        (f"{HEADER},first_token\n5,32,3,0.2\n", "same clock"),
    ],
)
def test_a_bad_cell_is_named(read, text, message):
    with pytest.raises(js.InputError, match=message):
        read(text)


def test_missing_counts_are_skipped_and_missing_times_are_kept(read):
    text = f"{HEADER},first_token,end\n11,5,0,,\n10,7,2,10.5,12\n12,,4,13,14\n"
    with pytest.warns(js.InputWarning, match="counts as 1"):
        trace = read(text)
    assert (trace.skipped, trace.output_tokens.tolist()) == (1, [2, 1])
    np.testing.assert_equal([trace.measured_ttft, trace.measured_response], [[0.5, np.nan], [2, np.nan]])


@pytest.mark.parametrize("unset", ["0.0", "-1"])
def test_a_time_that_the_server_never_set_is_unmeasured(read, unset):
    with pytest.warns(js.InputWarning, match="counts as unmeasured"):
        trace = read(f"{HEADER},first_token,end\n0,5,2,{unset},{unset}\n10,7,2,10.5,{unset}\n11,7,2,12,14\n")
    np.testing.assert_equal([trace.measured_ttft, trace.measured_response], [[np.nan, 0.5, 1], [np.nan, np.nan, 3]])


def test_a_log_with_a_length_keeps_it_unless_tokens_are_asked_for(read):
    text = f"{HEADER},length\n0,5,2,1.5\n"
    assert read(text).input_tokens is None
    assert read(text, "trace.csv", {"input_tokens": "input_tokens"}).input_tokens.tolist() == [5]


MOONCAKE = {"arrival": "timestamp", "input_tokens": "input_length", "output_tokens": "output_length"}


@pytest.mark.parametrize("last", ["1500", "1500.0"])
def test_mooncakes_timestamps_are_milliseconds(read, last):
    text = f"id,timestamp,input_length,output_length,hash_ids\n1,0,5,2,7\n2,{last},5,2,8\n"
    assert read(text, "trace.csv", MOONCAKE).arrival.tolist() == [0, 1.5]
    assert read(text, "trace.csv", MOONCAKE, time_unit="s").arrival.tolist() == [0, 1500]


def test_a_file_that_only_resembles_mooncakes_must_state_its_unit(read):
    text = "timestamp,input_length,output_length\n0,5,2\n15,5,2\n"
    with pytest.raises(js.InputError, match="--time-unit"):
        read(text, "trace.csv", MOONCAKE)
    assert read(text, "trace.csv", MOONCAKE, time_unit="s").arrival.tolist() == [0, 15]


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), min_size=2, max_size=12))
def test_two_prompts_share_their_blocks_up_to_the_first_different_hash(hashes):
    inputs = [4 * len(some) + 1 for some in hashes]
    trace = js.Trace.of_tokens(range(len(hashes)), inputs, [1] * len(hashes), hash_ids=hashes, block_tokens=4)
    for i, one in enumerate(hashes):
        for j, other in enumerate(hashes[:i]):
            same = next((k for k, (a, b) in enumerate(zip([*one, -1], [*other, -2], strict=False)) if a != b))
            found = 0
            if trace.prefixes is not None:
                (parent, end, _), (a, b) = trace.sharing, trace.prefixes.nodes[[i, j]]
                while a != b:
                    a, b = (parent[a], b) if end[a] > end[b] else (a, parent[b])
                found = end[a]
            assert found == 4 * same


def test_generated_requests_have_their_means_and_keep_a_seeds_arrivals():
    plain = js.Workload(jobs=8000).trace(3)
    trace = js.Workload(jobs=8000, input_tokens=900, output_tokens=50, prefixes=4, prefix_tokens=300).trace(3)
    np.testing.assert_array_equal(trace.arrival, plain.arrival)
    assert trace.input_tokens.mean() == pytest.approx(900, rel=0.03)
    assert trace.output_tokens.mean() == pytest.approx(50, rel=0.04)
    assert trace.input_tokens.min() > 300
    assert np.bincount(trace.prefixes.nodes)[1:] == pytest.approx([2000] * 4, rel=0.08)


def test_the_public_traces_need_only_their_columns(shared):
    azure = js.read_trace(
        shared / "data/traces/AzureLLMInferenceTrace_code.csv",
        {"arrival": "TIMESTAMP", "input_tokens": "ContextTokens", "output_tokens": "GeneratedTokens"},
    )
    assert (azure.jobs, azure.input_tokens.max(), round(azure.arrival[-1])) == (8819, 7437, 3436)
    mooncake = js.read_trace(
        shared / "data/traces/synthetic_trace.jsonl",
        {"arrival": "timestamp", "input_tokens": "input_length", "output_tokens": "output_length"},
    )
    assert (mooncake.jobs, mooncake.origin["block_tokens"], round(mooncake.arrival[-1] / 60)) == (3993, 512, 17)
