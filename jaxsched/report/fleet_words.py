"""A fleet and the way it is run, as a run's settings hold them, in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.dispatch.model.operations import Autoscale, Client
from jaxsched.dispatch.model.schema import Says, keys_of
from jaxsched.errors import counted
from jaxsched.report.words import duration, listed, period_words, round_percent

MOST_OUTAGES = 3  # that are told one by one
HOW_LOST = {"rejected": "is rejected", "timed_out": "times out", "failed": "fails"}


def _schema_sentences(kind: type, table: Mapping[str, Any]) -> Iterator[str]:
    """The schema's own sentences for the keys of this table that are not at their defaults."""
    for name, key in keys_of(kind).items():
        if (value := table.get(name, key.default)) != key.default:
            for says in key.marks(Says):
                yield says.sentence.format(value=value, time=duration(value) if "{time}" in says.sentence else "")


def _group_words(group: Mapping[str, Any], with_speed: bool) -> str:
    text = counted(group["count"], f"{group['type']} machine" if group["type"] else "machine")
    text += f" of speed {group['speed']:g}" if with_speed else ""
    discipline, slots = group.get("discipline", "fifo"), group["slots"]
    if discipline == "llm":
        model = group["step"] if isinstance(group.get("step"), str) else "a language model"
        if given := group.get("model"):
            gpu = group["gpu"] if isinstance(group["gpu"], str) else "GPU"
            model = given if isinstance(given, str) else given.get("name", "a language model")
            model += f" on {group.get('tensor_parallel', 1) * group.get('data_parallel', 1)} x {gpu}"
        model += {"prefill": ", for prompts only,", "decode": ", for outputs only,"}.get(group.get("role", ""), "")
        cache = f" with a cache of {group['kv_tokens']:,} tokens" if "kv_tokens" in group else ""
        text += f" serving {model} in batches of up to {counted(slots, 'request')}{cache}"
    elif discipline == "shared":
        text += f" sharing {counted(slots, 'core')} {'each ' * (group['count'] > 1)}among all jobs there"
    elif slots > 1:
        text += f" running {slots:,} jobs at once"
    return text + (f" (the balancer gives a machine at most {group['max_jobs']:,})" if "max_jobs" in group else "")


def _machines(fleet: Mapping[str, Any]) -> Iterator[str]:
    groups = [group for group in fleet["groups"] if group["count"]]
    text = listed([_group_words(group, any(other["speed"] != 1 for other in groups)) for group in groups])
    one_at_a_time = all(group["slots"] == 1 and "discipline" not in group for group in groups)
    yield "Up to " * ("autoscale" in fleet) + text + (", running one job at a time." if one_at_a_time else ".")
    yield from dict.fromkeys(sentence for group in groups for sentence in _schema_sentences(Group, group))
    yield from _schema_sentences(Fleet, fleet)
    if fleet["queue_limit"] is not None:
        behind = f" behind {counted(fleet['queue_limit'], 'other')}" if fleet["queue_limit"] else ""
        yield f"A machine rejects a job that would wait{behind}."
    if all(group.get("discipline") == "shared" and "max_jobs" not in group for group in groups):
        return  # nothing waits, so a timeout and priorities do nothing
    if fleet["timeout"] is not None:
        yield f"A job gives up after waiting {duration(fleet['timeout'])}."
    ranks = fleet.get("priority", {})
    for place, names in ("first", [n for n in ranks if ranks[n] > 0]), ("last", [n for n in ranks if ranks[n] < 0]):
        if names:
            yield f"Jobs of type {listed(sorted(names, key=ranks.__getitem__, reverse=True))} leave a queue {place}."


def _scaling(autoscale: Mapping[str, Any], full: float) -> Iterator[str]:
    """Sentences on the autoscaler. `full` is the utilization that a full machine reads."""
    counts = [machines for _, machines in autoscale["schedule"]]
    if autoscale["target"]:
        low, high = (autoscale["target"] * (1 + sign * autoscale["tolerance"]) for sign in (-1, 1))
        adding = f"Some are added when they are over {high:.1%} busy" if high < full else "Load never adds one"
        yield (
            f"The aim is to keep machines {round_percent(autoscale['target'])} busy"
            + (f", as a share of {autoscale['request']:g} slots. " if autoscale["request"] else ". ")
            + f"{adding}, and some are removed when they have been under {low:.1%} for "
            f"{duration(autoscale['stabilization'] or autoscale['period'])}, "
            f"down to {counted(autoscale['min_machines'], 'machine')}."
        )
    if counts:
        repeats = f", and repeats every {duration(autoscale['repeat'])}" if autoscale["repeat"] else ""
        what = "the least number of machines" if autoscale["target"] else "the number of machines"
        yield f"A schedule sets {what}, from {min(counts):,} to {max(counts):,}{repeats}."
    yield from _schema_sentences(Autoscale, autoscale)


def _failures(fleet: Mapping[str, Any], workload: Mapping[str, Any]) -> Iterator[str]:
    outages = fleet.get("outages", ())
    for outage in outages[:MOST_OUTAGES]:
        machines = counted(outage["count"], "machine") + (" is" if outage["count"] == 1 else " are")
        machines = machines if outage.get("zone") is None else f"Zone {outage['zone']} is"
        end = outage["duration"] and outage["start"] + outage["duration"]
        yield f"{machines} down {period_words(workload, outage['start'], end)}."
    if len(outages) > MOST_OUTAGES:
        yield f"The run has {counted(len(outages) - MOST_OUTAGES, 'further outage')}."
    random = dict.fromkeys((group["mtbf"], group["mttr"]) for group in fleet["groups"] if "mtbf" in group)
    if random:
        rates = listed([f"every {duration(up)} for {duration(down)}" for up, down in random], "or")
        which = "Each machine fails" if all("mtbf" in group for group in fleet["groups"]) else "Some machines fail"
        yield f"{which} at random, on average {rates}."
    if outages or random:
        when = f"after {duration(fleet['detection_delay'])}" if "detection_delay" in fleet else "at once"
        yield f"The balancer notices {when}" + (
            ", and jobs there hang until then." if "silent_outages" in fleet else "."
        )


def _clients(client: Mapping[str, Any]) -> Iterator[str]:
    if client["retries"] and client["retry_on"]:
        budget = (
            ""
            if client["budget"] is None
            else f", while retries stay under {round_percent(client['budget'])} of all jobs"
        )
        lost = listed([words for cause, words in HOW_LOST.items() if cause in client["retry_on"]], "or")
        yield f"A job that {lost} is tried up to {counted(client['retries'], 'more time')}{budget}."
    yield from _schema_sentences(Client, client)


def fleet_facts(settings: Mapping[str, Any]) -> dict[str, str]:
    """Sentences about a run's fleet, by heading. A heading that does not apply is left out."""
    fleet = settings["fleet"]
    parts = {
        "Fleet": _machines(fleet),
        "Autoscaling": _scaling(fleet["autoscale"], Fleet.from_settings(fleet).full_utilization)
        if "autoscale" in fleet
        else (),
        "Failures": _failures(fleet, settings["workload"]),
        "Clients": _clients(fleet["client"]) if "client" in fleet else (),
    }
    return {heading: text for heading, sentences in parts.items() if (text := " ".join(sentences))}
