"""List the compile cache's entries, the most recently used first, or clear it."""

import argparse
import datetime

from tensorglass.cli.terminal import add_json_flag, show
from tensorglass.compiler.cache import format_key
from tensorglass.compiler.cache_folder import CacheFolder, cache_path, max_bytes
from tensorglass.errors import FileError
from tensorglass.memory.pictures import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("--kernels", action="store_true", help="list each kernel too, and not only the models")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    folder = CacheFolder(cache_path())
    try:
        entries = folder.entries()
        if arguments.action == "clear":
            folder.trim(0)
    except OSError as error:
        raise FileError(f"Can't {arguments.action} the cache in '{folder.path}': {error.strerror}.") from None
    total = sum(entry.size for entry in entries)
    if arguments.action == "clear":
        facts = {"folder": str(folder.path), "removed_entries": len(entries), "removed_bytes": total}
        show(arguments, facts, [f"Removed {len(entries)} entries, {format_bytes(total)}, from {folder.path}."])
        return 0
    listed = []
    lines = []
    with_engine = {entry.path.stem for entry in entries if entry.is_engine}
    for entry in entries:
        key = entry.key()
        used = datetime.datetime.fromtimestamp(entry.used).astimezone()
        listed.append({"key": key, "bytes": entry.size, "used": used.isoformat(timespec="seconds")})
        is_only_a_key = entry.path.stem in with_engine and not entry.is_engine
        if arguments.kernels or (("model" in key or not key) and not is_only_a_key):
            lines.append(f"{used:%Y-%m-%d %H:%M} {format_bytes(entry.size):>10}  {format_key(key) or 'damaged'}")
    usage = f"{format_bytes(total)} of {format_bytes(max_bytes())}"
    lines.append(f"{len(entries)} entries, kernels included, take {usage} in {folder.path}.")
    show(arguments, {"folder": str(folder.path), "bytes": total, "max_bytes": max_bytes(), "entries": listed}, lines)
    return 0
