"""The host's memory, and what glibc does with it."""

import ctypes
import os
import platform
import sys

import psutil

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def host_memory() -> int:
    return psutil.virtual_memory().total


def restart_with_huge_pages() -> None:
    """XLA maps a CPU step's scratch memory anew each time, and small pages cost a third of a step.

    glibc takes this setting only from the environment, when a process starts.
    """
    if _has_glibc() and not HUGE_PAGES.keys() & os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | HUGE_PAGES)


def release_freed_memory() -> None:
    """glibc keeps what the compiler has freed, which for the paper's train step is 1.5 GB."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
