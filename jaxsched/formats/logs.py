"""Logs with a job on each line: SWF, Slurm's accounting, and lines that a pattern describes; and JUnit reports."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, pairwise
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxsched.errors import InputError
from jaxsched.formats.cells import matches, text_cells
from jaxsched.formats.delimited import read_delimited
from jaxsched.formats.opening import numbered
from jaxsched.formats.tables import NOT_IN_FORMAT, ReadRequest, Table, name_key

SWF_FIELDS = [
    "job", "arrival", "wait", "length", "processors", "cpu_time", "memory", "requested_processors", "requested_time",
    "requested_memory", "status", "user", "group", "executable", "queue", "partition", "preceding_job", "think_time",
]  # fmt: skip
SWF_ROLES = {"width": "processors", "estimate": "requested_time"}
SLURM_COLUMNS = ("JobID", "JobIDRaw", "JobName", "State")  # These tell finished jobs from steps and from the others.
UNFINISHED = ("running", "pending", "suspended", "requeued", "resizing", "r", "pd")
RULE = r"-+(?: +-+)+ *"  # the line under the header of a table in fixed columns


def read_swf(request: ReadRequest) -> Iterator[Table]:
    """The Standard Workload Format of the Parallel Workloads Archive."""
    wanted = request.wanted(SWF_FIELDS)
    least = 1 + max([3, *(i for i in wanted if name_key(SWF_FIELDS[i]) in request.known and request.only_known)])
    facts: dict[str, int] = {}
    for lines in numbered(request.blocks):
        for _, line in lines[:200]:
            if found := re.match(r"\s*;\s*UnixStartTime:\s*(\d{9,10})\b", line):
                facts["epoch"] = int(found[1])
            if found := re.match(r"\s*;\s*MaxProcs:\s*(\d{1,9})\b", line):
                facts["processors"] = int(found[1])
        jobs = {number: line.strip() for number, line in lines if not line.lstrip().startswith((";", "#"))}
        rows, words = np.array(list(jobs), int), pc.utf8_split_whitespace(pa.array(jobs.values(), pa.string()))
        widths = pc.list_value_length(words).to_numpy()
        if (short := widths < least).any():
            raise InputError(f"{request.path}, row {rows[short][0]}: an SWF job needs at least {least} fields")
        extra = [SWF_FIELDS.index(name) for name in (*SWF_ROLES.values(), "requested_processors", "status", "job")]
        padded = pc.list_slice(words, 0, len(SWF_FIELDS), return_fixed_size_list=True)
        cells = {i: text_cells(pc.list_element(padded, i).fill_null("")) for i in sorted({*wanted, *extra})}
        yield Table(request.path, SWF_FIELDS, cells, rows, unknown="-1", facts=facts)


def describe_swf(table: Table) -> Table:
    """A job's width is the processors that it used or else asked for. Parts of jobs that have a row are skipped."""
    used, asked = (table.column(name).text() for name in ("processors", "requested_processors"))
    widths = used.mask(used.isin(["", "0"]), asked)
    unknown = widths.isin(["", "0"])
    notes = ["Where the log gives no count of processors, a job takes one slot."] * bool(unknown.any())
    table = replace(table.with_columns({"processors": widths.mask(unknown, "1")}), roles=SWF_ROLES, notes=notes)
    job, partial = table.column("job").text(), table.column("status").text().isin(["2", "3", "4"])
    return table.without((partial & job.isin(job[~partial])).to_numpy(bool), "for parts of jobs")


def read_spaces(request: ReadRequest) -> Iterator[Table]:
    """Cells with white space between them."""

    def with_tabs(line: str) -> str:
        return ("# " + "\t".join(line[2:].split())) if line.startswith("# ") else "\t".join(line.split())

    blocks = ("\n".join(map(with_tabs, block.split("\n"))) for block in request.blocks)
    return read_delimited(replace(request, blocks=blocks), "\t")


def read_sacct(request: ReadRequest) -> Iterator[Table]:
    """Slurm's sacct, with --parsable or in the fixed columns that the dashes under its header mark."""
    head = next(request.blocks, "")
    blocks = chain([head], request.blocks)
    if not (rule := re.match(rf"\n*.*\n({RULE})\n", head)):
        return read_delimited(replace(request, blocks=blocks))
    starts, rows = [dashes.start() for dashes in re.finditer("-+", rule[1])][1:], count(1)

    def with_tabs(line: str) -> str:
        row = next(rows)
        if any(line[start - 1 : start].strip() for start in starts):
            raise InputError(f"{request.path}, row {row} does not keep to the columns; run sacct with -P")
        return ("" if line == rule[1] else "\t".join(line[a:b] for a, b in pairwise([0, *starts, None]))) + "\n"

    tabbed = ("".join(map(with_tabs, block.split("\n")[:-1])) for block in blocks)
    return read_delimited(replace(request, blocks=tabbed), "\t")


def finished_slurm_jobs(table: Table) -> Table:
    """Skip jobs that had not ended, and steps such as 70.batch or 70.0, whose time is part of job 70's."""
    read = {name_key(table.names[i]): i for i in table.cells}
    from_slurm = table.format == "sacct" or read.keys() & {"submit", "elapsed", "elapsedraw"}
    mend = "run sacct with -X, or with -P and the column JobID"
    if ids := [read[name] for name in ("jobid", "jobidraw", "1") if name in read]:
        text = table.column(ids[0]).text()
        if from_slurm or text.str.endswith((".batch", ".extern")).any():
            if (cut := matches(text, r"\d[^.\[]*\+") & text.duplicated().to_numpy(bool)).any():
                raise InputError(
                    f"{table.path}, row {table.rows[cut][0]}: a job or a step has its id cut short; {mend}"
                )
            jobs = text.str.replace(r"\..*", "", regex=True)
            has_job = pc.is_in(pa.array(jobs), pa.array(text[jobs == text])).to_numpy(zero_copy_only=False)
            table = table.without((jobs != text).to_numpy(bool) & has_job, "for the steps of Slurm jobs")
    elif "jobname" in read and table.column(read["jobname"]).text().isin(["batch", "extern"]).any():
        raise InputError(f"{table.path} has Slurm's job steps, and nothing to tell them from jobs; {mend}")
    for name, words in (("state", UNFINISHED), ("end", ["unknown"])) if from_slurm else ():
        if name in read:
            table = table.without(table.column(read[name]).among(words), "for jobs that had not ended")
    return table


def matching(request: ReadRequest, pattern: str, always: Sequence[str] = (), must_fit: str = "(?!)") -> Iterator[Table]:
    """A column for each named group of `pattern`. Other lines are skipped, unless several of them match `must_fit`."""
    try:
        compiled = re.compile(re.sub(r"(?<!\\)\(\?<(?=[^\W\d])", "(?P<", pattern))
    except (re.error, OverflowError) as error:
        raise InputError(f"--pattern is not a regular expression: {error}") from error
    if not (names := list(compiled.groupindex)):
        raise InputError(r"--pattern needs a named group for each column, such as (?P<length>\S+)")
    wanted = sorted({*request.wanted(names), *map(names.index, always)})
    for lines in numbered(block.replace("\xa0", " ") for block in request.blocks):
        found = {number: match for number, line in lines if (match := compiled.search(line))}
        # The first and last lines of a log that is being written may be incomplete.
        unread = [number for number, line in lines[1:-1] if number not in found and re.search(must_fit, line)]
        if len(unread) > len(found) // 1000:
            raise InputError(f"{request.path}, row {unread[0]} is a request in another format; pass --pattern")
        cells = {i: text_cells([(match[names[i]] or "").strip() for match in found.values()]) for i in wanted}
        skipped = Counter({NOT_IN_FORMAT: len(lines) - len(found)})
        yield Table(request.path, names, cells, np.array(list(found), int), skipped)


def read_pattern(request: ReadRequest) -> Iterator[Table]:
    """The named groups of --pattern are the columns."""
    return matching(request, request.options.pattern or "")


def read_junit(request: ReadRequest) -> Iterator[Table]:
    """A row for each test case, numbered by its place. `test` is its class and name. A skipped case takes 0 s."""
    try:
        cases = list(ElementTree.fromstring("".join(request.blocks).lstrip()).iter("testcase"))
    except ElementTree.ParseError as error:
        raise InputError(f"{request.path} is not XML: {error}") from error
    columns = {"test": ["::".join(filter(None, map(case.get, ("classname", "name")))) for case in cases]}
    columns["time"] = [case.get("time", "" if case.find("skipped") is None else "0") for case in cases]
    columns |= {name: [case.get(name, "") for case in cases] for name in ("classname", "file")}
    yield Table(
        request.path, list(columns), dict(enumerate(map(text_cells, columns.values()))), np.arange(len(cases)) + 1
    )
