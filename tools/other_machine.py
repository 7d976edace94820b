"""Checks the code for a CPU that this machine lacks, on that CPU or its emulator.

    python tools/other_machine.py pack FOLDER cpu:neon   # here, with PyTorch
    python tools/other_machine.py check FOLDER           # there, with only the package's own dependencies

`pack` saves engines for the target, and the results of the same kernels in this machine's instructions, which the tests
hold to eager PyTorch. `check` runs the stored code, and fails if a result differs or this CPU can run none of it.
"""

import argparse
import itertools
import logging
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import tensorglass as tg
from tensorglass.backends.cpu.isa import DOT_EXTENSIONS
from tensorglass.backends.selection import why_code_cannot_run
from tensorglass.program.engine_file import EngineFile

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-9}
PROMPT = list(range(3, 80))


def leaves(result):
    if isinstance(result, Mapping | tuple | list):
        return [x for item in (result.values() if isinstance(result, Mapping) else result) for x in leaves(item)]
    if result is None:
        return []
    x = np.asarray(result)
    return [x.astype(np.float32) if x.dtype.name == "bfloat16" else x]  # NumPy's files lose that type.


def results_of(loaded, inputs):
    if isinstance(loaded, tg.LanguageModel):
        return leaves((loaded.logits(PROMPT), np.array(loaded.generate(PROMPT, max_new_tokens=8))))
    return leaves(loaded(*(x.copy() for x in inputs)))


def targets_for(target, precision):
    dot = DOT_EXTENSIONS.get((target.removeprefix("cpu:"), precision))
    return [target, f"{target}+{dot[0]}"] if dot else [target]


def operator_cases(target):
    import torch
    from support import catalogue

    for dtype in torch.float32, torch.int64, torch.float16:
        for name in (name for name in catalogue.names_for(dtype) if not name.startswith(catalogue.UNDEFINED)):
            for sample in catalogue.samples_of(name, dtype, 1):
                model, tensors = catalogue.as_model(name, sample)
                try:
                    inputs = [x.contiguous().numpy() for x in tensors]
                    model(*map(torch.tensor, inputs))
                except Exception:  # Eager refuses it, or NumPy can't hold it.
                    continue
                try:
                    engine = tg.compile(model, tuple(map(torch.tensor, inputs)), target=target)
                except tg.CaptureError:  # It does not export.
                    continue
                if not engine.report.fallbacks:
                    yield f"{name} {dtype}", engine, inputs


def model_cases(target):
    import torch
    from support import architectures, language_models

    for name in architectures.ARCHITECTURES:
        torch.manual_seed(0)
        model, inputs = architectures.build(name)

        def by_position(*given, model=model, names=tuple(inputs)):
            return model(**dict(zip(names, given, strict=True)), return_dict=False)

        for precision in ("float32", "bfloat16", "int8") if name in ("roberta", "regnet", "whisper") else ("float32",):
            for each in targets_for(target, precision):
                engine = tg.compile(by_position, tuple(inputs.values()), target=each, precision=precision)
                yield f"{name} {precision} {each[4:]}", engine, [x.numpy() for x in inputs.values()]
    for precision in "float32", "bfloat16", "int8", "int4":
        for name, each in itertools.product(("llama", "mistral"), targets_for(target, precision)):
            llm = tg.LanguageModel(language_models.build(name), precision, target=each)
            yield f"generating {name} {precision} {each[4:]}", llm, []


def pack(folder, target):
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with torch.no_grad():
        for cases in model_cases, operator_cases:
            for name, compiled, inputs in cases(target):
                compiled.save(folder / f"{name}.tg")
                np.savez(folder / f"{name}.inputs.npz", *inputs)
                np.savez(folder / f"{name}.results.npz", *results_of(compiled, inputs))
    print(f"Packed {len(list(folder.glob('*.tg')))} engines for {target}.")


def assert_close(got, want):
    np.testing.assert_equal((got.dtype, got.shape), (want.dtype, want.shape))
    if (tolerance := TOLERANCES.get(want.dtype.name)) is None:
        return np.testing.assert_array_equal(got, want)
    np.testing.assert_allclose(got, want, tolerance, tolerance * np.abs(want[np.isfinite(want)]).max(initial=1))


def check(folder):
    packed, wrong = sorted(folder.glob("*.tg")), 0
    paths = [path for path in packed if not why_code_cannot_run(EngineFile(path).header)]
    for path in paths:
        inputs, results = (np.load(path.with_suffix(f".{part}.npz")).values() for part in ("inputs", "results"))
        try:
            for got, want in zip(results_of(tg.load(path), inputs), results, strict=True):
                assert_close(got, want)
        except (AssertionError, tg.TensorglassError) as error:
            wrong += 1
            print(f"{path.stem}: {' '.join(str(error).split())[:400]}", flush=True)
    print(f"{len(paths) - wrong} of {len(paths)} engines agree, and this CPU can't run {len(packed) - len(paths)}.")
    return bool(wrong or not paths)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("pack", "check"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("target", nargs="?", default="cpu:neon", help="what to pack for")
    options = parser.parse_args()
    sys.exit(pack(options.folder, options.target) if options.action == "pack" else check(options.folder))
