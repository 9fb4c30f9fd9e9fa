"""`fit`: learns a twin of a server, from runs or from a calibration that it replays first."""

import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from tracekit.analysis.render.result import Result
from tracekit.common.errors import InputError, TracekitError
from tracekit.common.outputs import StrPath, claim, whole_file
from tracekit.common.terminal import notice
from tracekit.common.units import SECOND
from tracekit.jobs.replay import replay
from tracekit.jobs.report import load_run
from tracekit.run.read import Run
from tracekit.run.write import new_folder
from tracekit.sim.fit import calibration
from tracekit.sim.fit.learn import learn
from tracekit.sim.fit.view import twin_view
from tracekit.sim.twin import is_twin


@dataclass(frozen=True, repr=False)
class Fit(Result):
    """`figures` is what the file holds. It stands for that file wherever a path is taken, as in `twin=fit(run)`."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


def fit(
    *runs: StrPath,
    url: str | None = None,
    output: StrPath = "twin.json",
    force: bool = False,
    progress: bool = False,
    **options: Any,
) -> Fit:
    """Learn a twin from runs of one server, and write it to `output`.

    With `url`, first replay a calibration of at most three minutes there, into a new folder in runs/. `options` are
    those of `replay` that say how to reach it, such as `model`.
    """
    if not runs and not url:
        raise InputError("Name a run to learn from, or a server to calibrate with --url.")
    if options and not url:
        raise InputError(
            f"--{next(iter(options)).replace('_', '-')} is for the server of --url. Add that, or leave it out."
        )
    with claim(output, force=force, ours=is_twin, inputs=runs) as path:
        opened: list[Run] = [load_run(run) for run in runs]
        if url:
            opened.append(_calibrate(progress, url=url, **options))
        twin = learn(opened)
        with whole_file(path) as partial:
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(twin)) + b"\n")
    return Fit(msgspec.to_builtins(twin, str_keys=True), twin_view(str(path), twin), path)


def _calibrate(progress: bool, **server: Any) -> Run:
    began = time.monotonic()
    if progress:
        notice("Calibrating for at most three minutes. It ends in a burst, so use a server that has no other users.")
    with TemporaryDirectory() as folder:
        pilot = _replay(
            calibration.pilot_trace(),
            calibration.MOST_PILOT_SECONDS,
            output=Path(folder, "pilot"),
            concurrency=1,
            duration=f"{calibration.PILOT_SECONDS}s",
            **server,
        )
        speeds = calibration.speeds_of(pilot)
    seconds_left = calibration.MOST_SECONDS - (time.monotonic() - began)
    trace = calibration.calibration_trace(speeds)
    return _replay(trace, seconds_left, output=new_folder("calibration"), progress=progress, **server)


def _replay(trace: Any, most_seconds: float, **options: Any) -> Run:
    report = replay(trace, stop_when=lambda so_far: so_far.elapsed_ns > most_seconds * SECOND, **options)
    run = load_run(Path(report))
    if run.info.ended == "interrupted":
        raise KeyboardInterrupt
    if run.info.error:
        raise TracekitError(f"The calibration failed: {run.info.error}")
    return run
