"""The summary of one benchmark of a language model's server, as `vllm bench serve --save-result` writes it."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from jaxsched.errors import InputError
from jaxsched.formats.opening import MAX_LINE, read_text, reading


class Summary(NamedTuple):
    """Times are means, in seconds."""

    name: str
    requests: int
    input_tokens: float
    output_tokens: float
    rate: float | None  # of an open loop
    concurrency: int | None  # of a closed one
    ttft: float
    tpot: float


def _summary(name: str, result: dict[str, Any]) -> Summary:
    requests, rate, most = int(result["completed"]), float(result["request_rate"]), result.get("max_concurrency")
    if requests < int(result.get("num_prompts", requests)):
        raise InputError(f"only {requests} of {result['num_prompts']} requests completed; use a run without failures")
    if math.isfinite(rate) and most:
        raise InputError("it has both a request rate and a concurrency; run with one, or with --save-detailed")
    inputs, outputs = (result[f"total_{side}_tokens"] / requests for side in ("input", "output"))
    if not math.isfinite(inputs + outputs):
        raise InputError("its counts of tokens are not finite numbers")
    ttft, tpot = (result[f"mean_{time}_ms"] / 1000 for time in ("ttft", "tpot"))
    load = (rate, None) if math.isfinite(rate) else (None, int(most or requests))
    if outputs < 2 or not (0 < tpot < math.inf and 0 < ttft < math.inf):
        raise InputError("it has no time per output token; run with outputs of several tokens")
    return Summary(name, requests, inputs, outputs, load[0], load[1], ttft, tpot)


def read_summary(path: Path) -> Summary | None:
    """None if the file is no such summary, or also has its single requests, which say more."""
    if path.suffix.lower() != ".json" or not path.is_file() or path.stat().st_size > MAX_LINE:
        return None
    try:
        result = json.loads(read_text(path, MAX_LINE))
    except json.JSONDecodeError:
        return None
    if not isinstance(result, dict) or "mean_tpot_ms" not in result or "start_times" in result:
        return None
    with reading(path):
        try:
            return _summary(path.name, result)
        except KeyError as error:
            raise InputError(f"{path}: this summary lacks {error}") from error
        except (ArithmeticError, TypeError, ValueError) as error:
            raise InputError(f"{path}: {error}") from error
