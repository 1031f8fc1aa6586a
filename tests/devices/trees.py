"""Writes the parts of /proc and /sys that a test needs."""

from moorage.sdk import GIB, KIB


def write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return root


def host(root, cpus=64, ram=128 * GIB, available=100 * GIB, flags="avx avx2", cgroup="0::/"):
    """A machine with no limits, and one thread on each core."""
    meminfo = f"MemTotal: {ram // KIB} kB\nMemFree: 1024 kB\nMemAvailable: {available // KIB} kB"
    return write(
        root,
        {
            "proc/meminfo": meminfo,
            "proc/cpuinfo": f"processor\t: 0\nmodel name\t: Simulated CPU\nflags\t\t: fpu {flags}\n",
            "proc/self/status": f"Name:\tpython\nCpus_allowed_list:\t0-{cpus - 1}",
            "proc/self/cgroup": cgroup,
            "sys/devices/system/cpu/online": f"0-{cpus - 1}",
        },
    )
