"""The peak memory of `tensorglass transcribe` on 3 minutes of speech and on 30. It needs espeak-ng.

python benchmarks/transcription_memory.py [NAME or saved transcriber] [flags of the command]
"""

import io
import os
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

TEXT = (
    "The ferry leaves the harbour at seven, and returns before the evening tide. Please bring two baskets of apples "
    "from the market. The library on the corner is closed on Monday, but the museum across the river stays open until "
    "nine. After the storm had passed, the farmers walked through the fields and counted the trees that had fallen. "
    "Passengers with bicycles should board first. In winter the afternoon crossing is often cancelled, so ask at the "
    "office before you set out. Dogs travel free, and must stay with their owners until the boat has stopped."
)
COMMAND = [sys.executable, "-m", "tensorglass"]


def write_speech(path, minutes):
    """Write `TEXT` over and over. It lasts longer than a window, so that no window repeats itself."""
    with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", "-s", "150", "--stdout", TEXT]))) as spoken:
        rate = spoken.getframerate()
        frames = spoken.readframes(10 * 60 * rate)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        size = minutes * 60 * rate * 2
        for written in range(0, size, len(frames)):
            file.writeframes(frames[: size - written])


def measure(words):
    """Run a command, and give its peak resident memory in MiB, as Linux counts it, and its CPU seconds."""
    _, status, usage = os.wait4(os.posix_spawn(words[0], words, os.environ), 0)
    if status:
        sys.exit("The command failed.")
    return usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    model, *flags = sys.argv[1:] or ["openai/whisper-tiny"]
    with tempfile.TemporaryDirectory() as folder:
        sound = Path(folder, "talk.wav")
        text = Path(folder, "talk.txt")
        if not os.path.isfile(model):  # The compiler's own peak would hide the difference.
            saved = f"{folder}/whisper.tg"
            subprocess.run([*COMMAND, "compile", model, "--task", "transcribe", "-o", saved], check=True)
            model = saved
        peaks = []
        for minutes in 3, 30:
            write_speech(sound, minutes)
            peak, seconds = measure([*COMMAND, "transcribe", model, str(sound), "-o", str(text), *flags])
            peaks.append(peak)
            words = len(text.read_text("utf-8").split())
            print(f"{minutes:2} minutes  {peak:5.0f} MiB  {seconds:6.1f} CPU seconds  {words:,} words", flush=True)
        print(f"Ten times the sound takes {peaks[1] / peaks[0]:.2f} times the memory.")
