"""Compare the kernels, step order, arena size and saved file that two commits generate for a corpus of models.

A refactoring should show no difference. The exit status is 1 if there is one.
"""

import argparse
import fnmatch
import hashlib
import importlib.metadata
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.replay.cases import CASES, targets_of
from tools.replay.differences import Snapshot, differences

ROOT = Path(__file__).parents[2]
# Snapshots are kept by a digest of all that decides them, so a base commit is compiled only once.
SNAPSHOTS = ROOT / ".replay"
LIBRARIES = ("torch", "transformers", "onnx", "llvmlite", "numpy")
TREE = ("src", "pyproject.toml")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.replay", description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit (default: HEAD)")
    parser.add_argument("new", nargs="?", help="a commit (default: the working tree)")
    parser.add_argument("--cases", default="*", metavar="GLOB", help=f"among {', '.join(CASES)}")
    parser.add_argument("--targets", default="*", metavar="GLOB", help="such as 'cuda' or 'cpu:avx2*'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    arguments = parser.parse_args()

    builds = [
        (case, target)
        for case in fnmatch.filter(CASES, arguments.cases)
        for target in fnmatch.filter(targets_of(case), arguments.targets)
    ]
    if not builds:
        parser.error("no case and target match")
    old = snapshots_of(arguments.old, builds, arguments.jobs)
    new = snapshots_of(arguments.new, builds, arguments.jobs)

    changed = 0
    for (case, target), before, after in zip(builds, old, new, strict=True):
        if lines := differences(before, after):
            changed += 1
            print(f"{case} for {target}:", *(f"  {line}" for line in lines), sep="\n")
    print(f"{changed} of {len(builds)} builds differ.")
    return 1 if changed else 0


def snapshots_of(commit: str | None, builds: list[tuple[str, str]], jobs: int) -> list[Snapshot]:
    """Compile each (case, target) with one commit's source, or with the working tree's."""
    with tempfile.TemporaryDirectory() as temporary:
        tree = Path(temporary)
        copy_tree(commit, tree)
        folder = SNAPSHOTS / digest_of(tree)
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{case}@{target}.json" for case, target in builds]
        missing = [path for path in paths if not path.exists()]
        print(f"Compiling {len(missing)} builds with {commit or 'the working tree'}.", file=sys.stderr)

        environment = {name: value for name, value in os.environ.items() if not name.startswith("TENSORGLASS_")}
        environment |= {"PYTHONPATH": str(tree / "src"), "TENSORGLASS_CACHE_DIR": str(tree / "cache")}

        def run_worker(number: int) -> None:
            if own := missing[number::jobs]:
                command = [sys.executable, "-m", "tools.replay.worker", tree, *own]
                subprocess.run(command, cwd=ROOT, env=environment, check=True)

        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(run_worker, range(jobs)))
    return [json.loads(path.read_text()) for path in paths]


def copy_tree(commit: str | None, folder: Path) -> None:
    """Copy a commit's source. The working tree is copied too, so that it may be edited during a replay."""
    if commit is not None:
        archive = subprocess.check_output(["git", "archive", commit, *TREE], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        return
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *TREE]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes((ROOT / name).read_bytes())


def digest_of(tree: Path) -> str:
    """Digest a source tree, the corpus and the versions of the libraries."""
    digest = hashlib.sha256(repr([importlib.metadata.version(name) for name in LIBRARIES]).encode())
    corpus = [Path(__file__).with_name(name) for name in ("cases.py", "models.py", "worker.py")]
    for path in [*sorted((tree / "src").rglob("*.py")), *corpus]:
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    sys.exit(main())
