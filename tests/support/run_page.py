"""Runs the `python` and `sh` blocks of a page of the manual in order, in the current folder.

Every search is cut to one trial. A command that needs a GPU, a cluster, a server or minutes is only parsed,
and one that is not ours is left out. The page's server, if it talks to one, is argv[2].
"""

import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import typer.main

from metasched.cli import app
from metasched.tuning.options import SearchOptions
from metasched.workers.imports import keep_torch_out

NEEDS_MORE = re.compile(r"--target cuda |--ray|--all-gpus|postgresql:|work_dir|metasched (serve|bench)|\|")
ADDRESS = "http://127.0.0.1:8642"


def parse(command, words):
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("metasched", words)


def run_commands(block):
    program = typer.main.get_command(app)
    for line in block.replace("\\\n", " ").splitlines():
        for part in re.split(r"&&| \| ", line):
            name, *words = shlex.split(part, comments=True) or [""]
            if Path(name).name != "metasched":
                continue
            if NEEDS_MORE.search(f"{line} ") and "sample" not in words:
                parse(program, words)
            else:
                assert not program.main(words, "metasched", standalone_mode=False), line


if __name__ == "__main__":
    checked = SearchOptions.checked
    SearchOptions.checked = lambda *given, **named: replace(checked(*given, **named), trials=1)
    text, names = Path(sys.argv[1]).read_text(), {}
    if "import torch" not in text:
        keep_torch_out()
    for server in sys.argv[2:]:
        text = re.sub(r"(trials[= ])\d+", r"\g<1>1", text.replace(ADDRESS, server))
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        print(block, flush=True)
        exec(block, names) if language == "python" else run_commands(block)
