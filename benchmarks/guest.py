"""A wall clock that really steps, and disks that are really frozen, slow and full, inside an emulated machine.

    python benchmarks/guest.py linux-image-VERSION-amd64.deb [CHECK ...]

It takes a Debian kernel package, and needs qemu-system-x86_64, a static busybox, dpkg and mkfs.ext4 on x86-64 Linux.
The guest has no network device, sees this machine's Python read-only, and writes only to disk images of its own.
The checks are in guest_checks.py. The exit status is 1 if a promise fails or the guest does not finish.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKS = ("clock_replay", "clock_record", "frozen_replay", "slow_replay", "frozen_record", "full_replay", "full_record")
SECONDS_A_CHECK = 400
MODULES = "virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4"
DISKS = {"frozen": ("2G", ""), "slow": ("2G", ",throttling.bps-write=1500000"), "full": ("64M", "")}


def snapshot(folder: Path) -> Path:
    """A copy of the code, with the bytecode of all that it imports: compiling takes minutes under emulation."""
    here = Path(__file__).resolve().parent
    shutil.copytree(here.parent / "tracekit", folder / "tracekit")
    shutil.copy(here / "guest_checks.py", folder)
    jobs = ", ".join(f"tracekit.jobs.{name}" for name in ("replay", "record", "import_trace"))
    imports = (
        f"import {jobs}, tracekit.cli, tracekit.sim.server, tracekit.replayer.worker.__main__, tracekit.recorder.watch"
    )
    subprocess.run([sys.executable, "-c", imports], cwd=folder, env={"PYTHONPYCACHEPREFIX": folder / "pyc"}, check=True)
    return folder


def pack_initramfs(root: Path, kernel: Path, shares: list[Path], code: Path, checks: list[str]) -> bytes:
    (release,) = kernel.glob("**/lib/modules/*")
    for part in ("drivers/virtio", "drivers/block", "net/9p", "fs", "lib", "crypto"):
        shutil.copytree(release / "kernel" / part, root / "lib/modules" / release.name / part)
    shutil.copy(shutil.which("busybox") or sys.exit("busybox is not installed."), root)
    lines = ["#!/busybox sh", "set -e", "/busybox mkdir -p /bin /proc /dev /tmp /guest", "/busybox --install -s /bin"]
    lines += ["mount -t proc proc /proc", "mount -t devtmpfs dev /dev", "ip link set lo up"]
    lines += ["depmod", f"modprobe -a {MODULES}"]
    for number, share in enumerate(shlex.quote(str(share)) for share in shares):
        lines += [f"mkdir -p {share}", f"mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 s{number} {share}"]
    for letter, name in zip("abc", DISKS, strict=True):
        lines += [f"mkdir /guest/{name}", f"mount -t ext4 /dev/vd{letter} /guest/{name}"]
    lines += ["export " + shlex.join([f"PYTHONPATH={code}", f"PYTHONPYCACHEPREFIX={code / 'pyc'}"])]
    lines += ["cd /guest", "exec " + shlex.join([sys.executable, "-u", str(code / "guest_checks.py"), *checks])]
    (root / "init").write_text("\n".join(lines) + "\n")
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*"))).encode()
    pack = ["./busybox", "cpio", "-o", "-H", "newc"]
    return subprocess.run(pack, input=names, cwd=root, capture_output=True, check=True).stdout


def qemu_command(folder: Path, package: Path, checks: list[str]) -> list[str]:
    kernel, code = folder / "kernel", snapshot(folder / "code")
    subprocess.run(["dpkg", "-x", package, kernel], check=True)
    shares = sorted({Path(path) for path in ("/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, code)})
    (folder / "initramfs").write_bytes(pack_initramfs(folder / "root", kernel, shares, code, checks))
    command = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "4G", "-nodefaults"]
    command += ["-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
    command += ["-kernel", str(next(kernel.glob("boot/vmlinuz-*"))), "-initrd", str(folder / "initramfs")]
    command += ["-append", "console=ttyS0 loglevel=0 panic=-1 mitigations=off tracekit_guest"]
    for number, share in enumerate(shares):
        command += [
            "-virtfs",
            f"local,path={share},mount_tag=s{number},security_model=none,readonly=on,multidevs=remap",
        ]
    for name, (size, options) in DISKS.items():
        subprocess.run(["mkfs.ext4", "-q", "-m", "0", folder / name, size], check=True, stdout=subprocess.DEVNULL)
        command += ["-drive", f"file={folder / name},format=raw,if=virtio,cache=unsafe{options}"]
    return command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("package", type=Path)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"Default: {' '.join(CHECKS)}")
    arguments = parser.parse_args()
    if unknown := set(checks := arguments.checks or list(CHECKS)) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(prefix="guest-") as folder:
        limit = ["timeout", "--foreground", str(SECONDS_A_CHECK * len(checks))]
        command, held = limit + qemu_command(Path(folder), arguments.package, checks), False
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as guest:
            for line in guest.stdout:
                print(line, end="", flush=True)
                held |= line == "Every promise held.\n"
    sys.exit(0 if held else "A promise failed, or the guest did not finish.")


if __name__ == "__main__":
    main()
