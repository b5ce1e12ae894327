"""Real tools through real chat templates: `python -m benchmarks.schemas TOOLS.json ... --templates FILE ...`.

Each JSON file is an MCP server's answer to `tools/list`. For each template, all the tools of a file go in one
request, none of them strict. It must succeed, and the prompt must name every tool. The last column counts the
tools whose whole schema can be enforced in that template's format; the others are enforced in part.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.templates import QUESTION, Trial
from corewise import CorewiseError
from corewise._text.grammar import schema_values
from corewise._text.schema import SizeLimit
from corewise._text.schema.arguments import arguments_source


def read_tools(path: Path) -> list[dict]:
    return [
        {"name": tool["name"], "description": tool.get("description"), "parameters": tool["inputSchema"]}
        for tool in json.loads(path.read_bytes())["tools"]
    ]


def failure(trial: Trial, tools: list[dict]) -> str:
    try:
        prompt = trial.prepare(QUESTION, tools)[1]
    except CorewiseError as error:
        return str(error)[:150]
    return next((f"{tool['name']} is not shown" for tool in tools if tool["name"] not in prompt), "")


def is_enforced(trial: Trial, tool: dict) -> bool:
    try:
        size = SizeLimit()
        arguments_source(schema_values(tool["parameters"], size), trial.call_format.notation, size)
    except CorewiseError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--templates", nargs="+", type=Path, required=True)
    arguments = parser.parse_args()
    servers, enforced = {path.stem: read_tools(path) for path in arguments.files}, {}
    tools = [tool for each in servers.values() for tool in each]
    print(f"| Template | Format | Failed requests | Whole schemas, of {len(tools)} |\n|---|---|---|---|")
    for path in arguments.templates:
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(path.read_text(encoding="utf-8"), Path(folder))
        failures = [f"{name}: {why}" for name, each in servers.items() if (why := failure(trial, each))]
        if (notation := trial.call_format.notation) not in enforced:
            enforced[notation] = sum(is_enforced(trial, tool) for tool in tools)
        cells = [path.stem, trial.format_name, "; ".join(failures) or "none", str(enforced[notation])]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
