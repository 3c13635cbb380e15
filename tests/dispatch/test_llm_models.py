"""Step times and caches from a model's config and a GPU's data sheet, against published sizes and measurements."""

import json
from dataclasses import replace

import pandas as pd
import pytest

import jaxsched as js
from jaxsched.dispatch.model.llm.architecture import architecture_of
from jaxsched.dispatch.model.llm.roofline import speed_range

SMALL = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
SMALL |= {"intermediate_size": 100, "vocab_size": 1000, "rope_scaling": None}


def group(model="llama-3.1-70b", gpu="h100", **keys):
    return js.Group(1, discipline="llm", model=model, gpu=gpu, **keys)


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("meta-llama/Llama-3.1-70B-Instruct", 70.6),
        ("mixtral-8x7b", 46.7),
        ("google/gemma-3-27b-it", 27.0),
        ("qwen2.5-72b", 72.7),
        ("qwen3-32b", 32.8),
        ("qwen3-30b-a3b", 30.5),
        ("qwen3.5-397b-a17b", 397),
        ("gpt-oss-20b", 20.9),
        ("deepseek-r1", 671),
    ],
)
def test_a_model_has_the_parameters_on_its_card(model, billions):
    assert architecture_of(model).parameters / 1e9 == pytest.approx(billions, rel=0.003)


def test_the_known_names_are_their_published_configs(shared):
    sizes = pd.read_csv(shared / "data/llm/models.csv").set_index("model")
    for path in (shared / "data/llm/configs").iterdir():
        model, size = architecture_of(str(path)), sizes.loc[path.stem]
        assert model == architecture_of(path.stem)
        assert (model.expert_parameters, model.kv_width) == (size["expert_params"], size["kv_values_per_token_layer"])
        assert model.layers - model.window_layers - model.linear_layers == size["full_attention_layers"]


def test_the_cache_is_as_large_as_vllm_reported():
    assert group(tensor_parallel=4).server.kv_tokens == pytest.approx(461_376, rel=0.02)
    assert group("llama-3.1-8b", "rtx4090").server.kv_tokens == pytest.approx(41_408, rel=0.03)
    halved = group(tensor_parallel=4, kv_precision="fp8").server
    assert halved.kv_tokens == pytest.approx(2 * group(tensor_parallel=4).server.kv_tokens, abs=2)


def test_the_longest_request_is_what_the_context_and_one_copy_of_the_cache_hold(tmp_path):
    def longest(**keys):
        (tmp_path / "config.json").write_text(json.dumps(SMALL | {"max_position_embeddings": 4096} | keys))
        return group(str(tmp_path)).server.longest

    assert longest() == longest(rope_scaling={"rope_type": "llama3", "factor": 8}) == 4096
    assert longest(rope_scaling={"type": "linear", "factor": 4.0}) == 16384
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}  # as Qwen's users add it
    assert longest(rope_scaling=yarn) == longest(rope_scaling=yarn, max_position_embeddings=8192) == 8192
    assert [group("qwen3-8b", context_tokens=given).server.longest for given in (None, 131_072)] == [40_960, 131_072]
    assert group("qwen3-30b-a3b", data_parallel=4, kv_tokens=40_000).server.longest == 10_000 - 8


def test_kv_heads_are_copied_and_a_window_is_charged_once():
    def kv_token(model, ways):
        return group(model, "b300", tensor_parallel=ways, precision="fp4").server.step.kv_token

    assert kv_token("qwen3-235b-a22b", 2) == 2 * kv_token("qwen3-235b-a22b", 4) == 2 * kv_token("qwen3-235b-a22b", 8)
    assert group("gpt-oss-120b", tensor_parallel=2).server.request_tokens == 128 + 8  # half its layers have a window


def test_a_short_request_is_not_charged_whole_windows_in_every_layer():
    """As in Phi-3, whose window of 2,047 tokens is half of its longest context."""
    plain, windowed = group(SMALL).server, group(SMALL | {"sliding_window": 2047}).server
    assert windowed == plain


def test_a_split_deployment_has_the_wider_range_of_measured_split_servers():
    for model in map(architecture_of, ("llama-3.1-70b", "deepseek-v3")):
        (slowest, fastest), split = speed_range(model, is_split=False), speed_range(model, is_split=True)
        assert split[0] < slowest < 1 < fastest <= split[1]


def test_a_decode_replica_takes_a_request_in_without_a_slow_step():
    both, decode = (
        group("deepseek-v3", "h200", tensor_parallel=8, role=role).server.step for role in ("both", "decode")
    )
    assert both.seconds(1, 50) > 1.1 * both.seconds(0, 51)
    assert decode.seconds(1, 50) == pytest.approx(decode.seconds(0, 51), rel=0.01)


def test_a_batch_reads_only_the_experts_that_it_touches():
    step = group("qwen3-235b-a22b", "h200", tensor_parallel=8).server.step
    reads = [step.seconds(0, batch) - step.base - step.sequence * batch for batch in (1, 2, 1000)]
    assert reads == pytest.approx([step.experts * share for share in (8 / 128, 1 - (120 / 128) ** 2, 1)])


def test_the_gpu_sets_vllms_limits_and_a_given_key_wins():
    limits = [group("qwen3-8b", gpu).server[:2] for gpu in ("l40s", "a100", "h100", "b200")]
    assert limits == [(256, 2048), (256, 2048), (1024, 8192), (1024, 16384)]
    given = group("qwen3-8b", slots=1, batch_tokens=7, kv_tokens=99, step="llama-3.1-8b-rtx4090")
    assert (*given.server[:3], given.server.step.attention) == (1, 7, 99, 0)


def test_a_fleet_file_finds_a_config_beside_it_and_is_written_to_need_none(tmp_path):
    (tmp_path / "mine").mkdir()
    (config := tmp_path / "mine/config.json").write_text(json.dumps({"text_config": SMALL}))
    gpu = "gpu = { memory_gb = 16, bandwidth_gb_s = 300, bf16_tflops = 60 }"
    (tmp_path / "a.toml").write_text(f'[[group]]\ncount = 2\ndiscipline = "llm"\nmodel = "mine"\nslots = 1\n{gpu}')
    js.write_fleet(fleet := js.read_fleet(tmp_path / "a.toml"), tmp_path / "b.toml")
    config.unlink()
    assert js.read_fleet(tmp_path / "b.toml") == fleet
    assert architecture_of(fleet.groups[0].model).parameters == 2 * (4 * 64 * 64 + 3 * 64 * 100) + 2 * 64 * 1000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, r"does not fit: in bf16 on 1 GPU its weights take 141\.1 GB"),
        ({"tensor_parallel": 3}, "does not divide"),
        ({"tensor_parallel": 4, "data_parallel": 2}, "has none"),
        ({"model": "llama-9"}, "neither a config.json nor a known name"),
        ({"model": SMALL | {"model_type": "mamba"}}, "'mamba' is not understood"),
        ({"model": SMALL | {"layer_types": ["conv"]}}, "'conv' are not understood"),
        ({"model": SMALL | {"hidden_size": None}}, "hidden_size is missing"),
        ({"model": SMALL | {"quantization_config": {"quant_method": "bitsandbytes"}}}, "give a precision"),
        ({"gpu": "h900"}, "'h900' is unknown"),
        ({"gpu": {"memory_gb": 80}}, "gpu.bandwidth_gb_s is missing"),
        ({"gpu": None}, "model needs a gpu"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(keys, message):
    with pytest.raises(js.InputError, match=message):
        group(**keys)


def test_roles_come_in_pairs():
    both = group("qwen3-8b")
    for roles in ["prefill"], ["decode", "both"], ["prefill", "decode", "both"]:
        with pytest.raises(js.InputError, match="role"):
            js.Fleet([replace(both, role=role) for role in roles])
