"""CPU time and peak memory of import, anonymize, inspect and transform on logs with text, beside another checkout's.

python benchmarks/text.py [--agent 5000] [--short 20000] [--beside CHECKOUT] [--keep FOLDER]

An agent's session has 50 turns, with prompts of 30,000 tokens on average. A short one has 5 turns of 600 characters.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import orjson
from rig import TRACEKIT, show

SHAPES = {  # turns, and the characters in the system prompt, a question and a reply
    "agent": (50, 20_000, 3800, 200),
    "short": (5, 1000, 200, 400),
}
_SESSIONS_AT_ONCE = 40


def write_log(path: Path, shape: str, requests: int) -> None:
    """Sessions are interleaved, and not named."""
    turns, system_chars, question_chars, reply_chars = SHAPES[shape]
    pick = random.Random(0)
    words = ["".join(pick.choices("etaoinshrdlu", k=pick.randint(2, 9))) for _ in range(5000)]

    def text(chars: int) -> str:
        return " ".join(pick.choices(words, k=chars * 2 // 13))

    system, sessions = {"role": "system", "content": text(system_chars)}, []
    with path.open("wb") as file:
        for number in range(requests):
            if number % (turns * _SESSIONS_AT_ONCE) == 0:
                sessions = [[system] for _ in range(_SESSIONS_AT_ONCE)]
            messages, reply = sessions[number % _SESSIONS_AT_ONCE], text(reply_chars)
            messages.append({"role": "user", "content": text(question_chars)})
            line = {
                "timestamp": 1.7e9 + number / 10,
                "duration_ms": 900,
                "prompt_tokens": sum(len(message["content"]) // 4 + 4 for message in messages),
                "completion_tokens": len(reply) // 4,
                "body": {"model": "m", "messages": messages},
                "reply": reply,
            }
            file.write(orjson.dumps(line) + b"\n")
            messages.append({"role": "assistant", "content": reply})


def cost(checkout: Path, *arguments: object) -> tuple[float, float]:
    """CPU seconds and peak MB."""
    command = [*TRACEKIT, *map(str, arguments)]
    process = subprocess.Popen(command, cwd=checkout, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed in {checkout}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def costs(checkout: Path, log: Path) -> dict[str, tuple[float, float]]:
    trace, other = log.with_suffix(".parquet"), log.with_suffix(".other.parquet")
    commands = {
        "import": ("import", log, "-o", trace),
        "anonymize": ("anonymize", trace, "-o", other),
        "transform --sample 50%": ("transform", trace, "--sample", "50%", "-o", other),
        "transform --scale 2x": ("transform", trace, "--scale", "2x", "-o", other),
        "transform, merging two": ("transform", trace, trace, "-o", other),
    }
    found = {name: cost(checkout, *arguments, "--force") for name, arguments in commands.items()}
    return found | {"inspect": cost(checkout, "inspect", trace)}


def measure(folder: Path, shape: str, requests: int, beside: Path | None) -> list[dict]:
    log = folder.resolve() / f"{shape}-{requests}.jsonl"
    if not log.exists():
        write_log(log, shape, requests)
    other = costs(beside, log) if beside else {}
    rows = []
    for command, (seconds, peak_mb) in costs(Path(__file__).parents[1], log).items():
        rows.append({"log": shape, "requests": requests, "command": command, "cpu_s": seconds, "peak_mb": peak_mb})
        if other:
            rows[-1] |= {"times_as_fast": other[command][0] / seconds, "its_peak_mb": other[command][1]}
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", type=int, default=5000, help="requests; 0 skips that log")
    parser.add_argument("--short", type=int, default=20_000)
    parser.add_argument("--beside", type=Path, help="a checkout of another version")
    parser.add_argument("--keep", type=Path, help="a folder for the logs, which are then made only once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sizes = [(shape, size) for shape in SHAPES if (size := getattr(options, shape))]
        show(
            [
                row
                for shape, size in sizes
                for row in measure(options.keep or Path(scratch), shape, size, options.beside)
            ]
        )
