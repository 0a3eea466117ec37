"""Runs clang-tidy on those of the given sources that are in build/compile_commands.json.

Nearly all of a run goes into library headers, so the sources of a folder that share their flags
are checked as one text. That can only clear them. A source that the joint run finds fault with,
perhaps for a name that its neighbour also uses, is checked alone, and that verdict stands.
"""

import bisect
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
Flags = tuple[str, ...]


def find_groups(sources: set[Path]) -> dict[tuple[Path, Flags], list[Path]]:
    groups = defaultdict(list)
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        if (source := Path(entry["file"])) in sources:
            words = shlex.split(entry["command"])
            groups[source.parent, tuple(words[1 : words.index("-o")])].append(source)
    return groups


def run(source: Path, flags: Flags) -> str:
    """Returns what is wrong, if anything."""
    options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    result = subprocess.run(
        [sys.argv[1], *options, source, "--", *flags, "-ferror-limit=0"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return f"{result.stdout}{source} has failed\n" if result.returncode else ""


def find_suspects(sources: list[Path], flags: Flags) -> list[Path]:
    texts = [source.read_text() for source in sources]
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joint:
        print(*texts, sep="", file=joint, flush=True)
        faults = run(Path(joint.name), (*flags, f"-iquote{sources[0].parent}"))
    ends = list(itertools.accumulate(text.count("\n") for text in texts))
    lines = re.findall(rf"^{re.escape(joint.name)}:(\d+):\d+: error", faults, re.MULTILINE)
    named = {bisect.bisect_left(ends, int(line), hi=len(ends) - 1) for line in lines}
    if faults and not named:
        return sources
    return [sources[i] for i in sorted(named)]


def may_have_unused_using(source: Path) -> bool:
    """In a joint run, a neighbour's use of the name would hide that."""
    text = re.sub(r"//.*", "", source.read_text())
    names = re.findall(
        r"(\w+)[,;]", " ".join(re.findall(r"\busing (?!namespace|enum)[\w:,\s]+::\w+;", text))
    )
    return any(len(re.findall(rf"\b{name}\b", text)) == 1 for name in names)


def check(sources: list[Path], flags: Flags) -> str:
    alone = list(filter(may_have_unused_using, sources))
    while len(rest := [x for x in sources if x not in alone]) > 1:
        if not (suspects := find_suspects(rest, flags)):
            rest = []
            break
        print("checking alone:", *(x.relative_to(ROOT) for x in suspects), flush=True)
        alone += suspects
    return "".join(run(source, flags) for source in alone + rest)


def main() -> None:
    """The arguments are clang-tidy's name, and the sources."""
    groups = find_groups({Path(name).resolve() for name in sys.argv[2:]})
    largest_first = sorted(groups, key=lambda key: -len(groups[key]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        faults = "".join(pool.map(lambda key: check(groups[key], key[1]), largest_first))
    print(f"clang-tidy: {sum(map(len, groups.values()))} sources in {len(groups)} groups")
    sys.exit(faults or None)


if __name__ == "__main__":
    main()
