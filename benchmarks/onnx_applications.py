"""Run three applications of ONNX Runtime with only their session class swapped, and compare their answers.

    pip install magika rapidocr-onnxruntime piper-tts pillow huggingface_hub
    python benchmarks/onnx_applications.py [magika] [rapidocr] [piper]

Each application runs in a process of its own for each runtime, since it may bind the class when it is imported.
A model that is handed over to ONNX Runtime is an error here.
"""

import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

import tensorglass as tg
from tensorglass.onnx import InferenceSession

ROOT = Path(__file__).parents[1]
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LINES = ["Invoice 2093 is due on Friday.", "Total: 418.50", "Thank you!", "Glass is made of sand, soda and lime."]
TOLERANCE = 1e-3


def magika():
    """Identify this repository's files. Gives the labels and their scores."""
    from magika import Magika

    paths = sorted([*ROOT.glob("docs/*"), *ROOT.glob("tools/*.py"), *ROOT.glob("src/tensorglass/debug/page/*.*")])
    results = Magika().identify_paths([*paths, Path(sys.executable).resolve()])
    return [str(x.output.label) for x in results], [x.score for x in results]


def rapidocr():
    """Read printed pages of several sizes, one of them upside down. Gives the lines, their boxes and their scores."""
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()
    found = []
    for size, count, angle in ((640, 320), 4, 0), ((500, 200), 2, 0), ((800, 600), 3, 180):
        page = Image.new("RGB", size, "white")
        ImageDraw.Draw(page).text((20, 20), "\n".join(LINES[:count]), "black", ImageFont.load_default(30), spacing=30)
        lines, _ = reader(np.asarray(page.rotate(angle)))
        found += lines
    return [(text, box) for box, text, _ in found], [score for _, _, score in found]


def piper():
    """Speak with both noise scales at 0, so that runs repeat. Gives each sentence's length, and the samples."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    repository, path = VOICE
    voice = PiperVoice.load(hf_hub_download(repository, path), hf_hub_download(repository, path + ".json"))
    chunks = voice.synthesize(" ".join(LINES), SynthesisConfig(noise_scale=0, noise_w_scale=0))
    sentences = [chunk.audio_float_array for chunk in chunks]
    return [len(x) for x in sentences], np.concatenate(sentences)


APPLICATIONS = {"magika": magika, "rapidocr": rapidocr, "piper": piper}


def answers(name, swapped):
    """Run an application. Gives what must be equal, what must be close, and the seconds that it took in all."""
    if swapped:
        warnings.simplefilter("error", tg.TensorglassWarning)
        onnxruntime.InferenceSession = InferenceSession
    start = time.perf_counter()
    exact, numbers = APPLICATIONS[name]()
    return exact, np.asarray(numbers, float), time.perf_counter() - start


def agrees(name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        theirs, expected, their_seconds = pool.submit(answers, name, False).result()
        ours, got, seconds = pool.submit(answers, name, True).result()
    if ours != theirs:
        print(f"{name:9} DIFFERS: {ours}, and not {theirs}")
        return False
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    print(f"{name:9} {len(ours)} equal answers, error {error:.0e}, {seconds:.1f} s against {their_seconds:.1f} s")
    return error <= TOLERANCE


if __name__ == "__main__":
    verdicts = [agrees(name) for name in sys.argv[1:] or APPLICATIONS]
    sys.exit(0 if all(verdicts) else 1)
