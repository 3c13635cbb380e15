"""Running the examples of one page of the manual, in order, in the current folder.

| The block's first line | What happens |
|---|---|
| ```sh | bash runs it, and each `jaxsched` command runs in this process |
| ```python | it is executed, with the names that the page's earlier blocks defined |
| ```toml | it is read as a fleet file |
| ```toml web.toml, or any language and a file's name | it is also saved under that name, for later blocks |
| ```text output | the block before it runs at full size, and must print this, with numbers within 2% |
"""

import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import typer

import jaxsched
from jaxsched.cli.main import app, main
from tests.manual import sizes

ROOT = Path(__file__).parents[2]
LANGUAGES = ("sh", "python", "toml", "text", "csv", "yaml", "json", "nginx", "haproxy")

# Programs that an example may call, but that are not run here.
NOT_RUN = {
    "pip": "it would change the environment",
    "make": "it runs these tests",
    "pytest": "it needs the user's own tests",
    "kubectl": "it needs a cluster",
    "helm": "it needs a chart",
    "sbatch": "it needs Slurm",
    "srun": "it needs Slurm; the flags of the jaxsched command after it are parsed",
    "vllm": "it needs a GPU",
    "python": "benchmarks, recipes and the papers' experiments take minutes; their flags are parsed",
}
# A jaxsched command with one of these is only parsed.
ONLY_PARSED = {
    "--coordinator": "it needs several processes, which tests/scale/test_hosts.py starts",
    "--device gpu": "it needs a GPU",
}

# `call` sends its arguments to this process, waits until they are dealt with, and prints what they printed.
PRELUDE = r"""
call() { { printf '%s\0' "$@"; echo; } >&$CALLS; read -r -u $REPLIES; cat "$PRINTED"; }
for name in $PROGRAMS; do eval "$name() { call $name \"\$@\"; }"; done
"""


class Block(NamedTuple):
    language: str
    name: str
    text: str


def blocks_of(page):
    found = re.findall(r"^```(\S*) *(.*)\n((?s:.*?))^```", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [Block(*parts) for parts in found]


def parse_command(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context("jaxsched", list(arguments))


class Parsed(Exception):
    pass


def parse_script(arguments):
    """Check that a script exists. If it is given arguments, run it until it has parsed them."""
    is_module = arguments[0] == "-m"
    script, *rest = arguments[is_module:]
    path = ROOT / (f"{script.replace('.', '/')}.py" if is_module else script)
    assert path.is_file(), f"{script} does not exist"

    def then_stop(parse):
        def parse_and_stop(parser, *_):
            raise Parsed(parse(parser, rest))

        return parse_and_stop

    parsers = {name: then_stop(getattr(ArgumentParser, name)) for name in ("parse_args", "parse_intermixed_args")}
    if rest:
        with (
            mock.patch.multiple(ArgumentParser, **parsers),
            mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
            pytest.raises(Parsed),
        ):
            runpy.run_path(str(path), run_name="__main__")


def run_command(arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert not stop.value.code, f"jaxsched {shlex.join(arguments)} exited with status {stop.value.code}"


def assert_printed(shown, printed):
    """Somewhere in `printed` stand the words of `shown`, and between them nearly its numbers."""
    number = r"(\d+(?:[.,]\d+)*)"
    shown, printed = (re.sub(r"-{2,}", "--", " ".join(text.split())) for text in (shown, printed))
    parts = re.split(number, shown)
    found = re.search(number.join(map(re.escape, parts[::2])), printed)
    assert found, f"the page shows\n{shown}\nbut the example printed\n{printed}"
    expected, got = ([float(text.replace(",", "")) for text in each] for each in (parts[1::2], found.groups()))
    assert got == pytest.approx(expected, rel=0.02, abs=2e-4), f"the example printed\n{printed}"


class Examples:
    """A page becomes one bash script, which calls back for each command and for the start of each block."""

    def __init__(self, page):
        self.blocks = blocks_of(page)
        self.names = {}  # of the Python blocks
        self.printed = ""  # by the latest block
        self.is_full_size = False

    def start_block(self, index):
        language, name, text = self.blocks[index]
        assert language in LANGUAGES, f"this block needs one of the languages {LANGUAGES}:\n{text}"
        if name == "output":
            return assert_printed(text, self.printed)
        self.printed = ""
        self.is_full_size = any(block.name == "output" for block in self.blocks[index + 1 : index + 2])
        if name:
            Path(name).write_text(text)
        if language == "toml":
            Path("block.toml").write_text(text if "[[group]]" in text else f"{text}\n[[group]]\ncount = 12\n")
            jaxsched.read_fleet("block.toml")
        elif language == "python":
            with ExitStack() as patches:
                exec(text if self.is_full_size else sizes.smaller(text, patches), self.names)

    def call(self, program, *arguments):
        line = shlex.join([program, *arguments])
        if program == "block":
            self.start_block(int(arguments[0]))
        elif program == "python":
            parse_script(arguments)
        elif program == "srun":
            parse_command(arguments[arguments.index("jaxsched") + 1 :])
        elif program == "jaxsched":
            parse_command(arguments)
            if not any(flag in line for flag in ONLY_PARSED):
                with ExitStack() as patches:
                    run_command(shlex.split(line if self.is_full_size else sizes.smaller(line, patches))[1:])

    def run(self):
        script = PRELUDE + "".join(
            f"call block {index}\n" + (block.text if block.language == "sh" else "")
            for index, block in enumerate(self.blocks)
        )
        script = re.sub(r"(?m) &$", "", script)  # commands take turns
        script = re.sub(
            rf"(?m)^((?:{'|'.join(NOT_RUN)}) .*) > \S+", r"\1", script
        )  # `INPUTS` stands in for their output
        (calls, their_calls), (their_replies, replies) = os.pipe(), os.pipe()
        printed = Path(".printed").absolute()
        given = {"CALLS": their_calls, "REPLIES": their_replies, "PRINTED": printed}
        given["PROGRAMS"] = " ".join(["jaxsched", *NOT_RUN])
        environment = os.environ | {name: str(value) for name, value in given.items()}
        with (
            subprocess.Popen(["bash", "-ec", script], env=environment, pass_fds=(their_calls, their_replies)) as bash,
            open(calls) as requests,
            open(replies, "w") as answers,
        ):
            os.close(their_calls)
            os.close(their_replies)
            for request in requests:
                with redirect_stdout(io.StringIO()) as output:
                    self.call(*request.split("\0")[:-1])
                self.printed += output.getvalue()
                printed.write_text(output.getvalue())
                print(file=answers, flush=True)
        assert bash.returncode == 0, "a line of an sh block failed"
