"""Makes a trace: from live traffic through a proxy, or from a synthetic workload."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.common.terminal import notice
from tracekit.common.units import Factor, Time
from tracekit.jobs.recording.listen import listen
from tracekit.jobs.recording.run import claim_run
from tracekit.jobs.recording.traffic import record_traffic, size_of
from tracekit.trace.write import claim_trace, write_trace


def record(
    output: StrPath = "trace.parquet",
    *,
    workload: str | Path | None = None,
    sessions: int | None = None,
    seed: int | None = None,
    rate: float | None = None,
    turns: str | int | None = None,
    input_tokens: str | int | None = None,
    output_tokens: str | int | None = None,
    duration: Time | None = None,
    upstream: str | Sequence[str] | None = None,
    sniff: int | str | None = None,
    command: Sequence[str] = (),
    port: int | None = None,
    host: str | None = None,
    max_requests: int | None = None,
    sample: Factor | None = None,
    session_header: str | None = None,
    add_usage: bool = False,
    no_text: bool = False,
    run: StrPath | None = None,
    replica_header: str | None = None,
    force: bool = False,
) -> Path:
    """Record the traffic to `upstream` through a proxy, or to the port `sniff` from its packets.

    With neither, write a synthetic `workload`. `run` names a folder that gets the recorded traffic as a run too.
    A recording lasts until `command` ends, `duration` or `max_requests` is reached, or it is interrupted. The trace
    is written before KeyboardInterrupt goes on.
    """
    synthetic: dict[str, Any] = {"workload": workload, "sessions": sessions, "seed": seed, "rate": rate, "turns": turns}
    synthetic |= {"input_tokens": input_tokens, "output_tokens": output_tokens}
    live: dict[str, Any] = {"command": command or None, "port": port, "host": host, "max_requests": max_requests}
    live |= {"sample": sample, "session_header": session_header}
    live |= {"add_usage": add_usage or None, "no_text": no_text or None, "run": run, "replica_header": replica_header}
    upstream = upstream if isinstance(upstream, str) else upstream or None
    is_synthetic = upstream is None and sniff is None
    own, other = (synthetic, live) if is_synthetic else (live, synthetic)
    for_proxy = {"--upstream": upstream, "--port": port, "--host": host, "--add-usage": add_usage or None}
    if sniff is not None and (wrong := next((name for name, value in for_proxy.items() if value is not None), None)):
        raise InputError(f"{wrong} is for the proxy, and --sniff only listens. Give only one.")
    if wrong := next((name for name, value in other.items() if value is not None), None):
        option = "A command after --" if wrong == "command" else f"--{wrong.replace('_', '-')}"
        if is_synthetic and wrong == "command":
            raise InputError(f"{option} is for recording live traffic. Add --upstream URL. An output is named with -o.")
        if is_synthetic:
            raise InputError(
                f"{option} is for recording live traffic. Add --upstream URL or --sniff PORT, or leave it out."
            )
        recorder = "--upstream" if sniff is None else "--sniff"
        raise InputError(f"{option} is for synthetic workloads, and {recorder} records live traffic. Give only one.")
    given = {name: value for name, value in own.items() if value is not None}
    with (
        claim_trace(output, force=force, inputs=[workload] if workload and Path(workload).is_file() else []) as path,
        claim_run(run, path, replica_header, force=force) as folder,
    ):
        given |= {"run": folder} if folder else {}
        if sniff is not None:
            listen(path, sniff, duration=duration, **given)
        elif upstream is not None:
            record_traffic(path, upstream, duration=duration, **given)
        else:
            _generate(path, duration=duration, **given)
    return path


def _generate(path: Path, **options: Any) -> None:
    from tracekit.workloads import generate

    rows, origin = generate(**options)
    write_trace(rows, path, origin)
    notice(f"Wrote {path}: {size_of(rows)}, from the synthetic {options.get('workload', 'chat')} workload.")
    if "workload" not in options:
        notice("To record real traffic instead: tracekit record --upstream URL")
