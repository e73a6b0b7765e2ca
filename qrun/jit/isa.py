"""The target instruction sets, and detection of those that the host CPU supports."""

import functools
import os
import platform
from dataclasses import dataclass, replace

from qrun.errors import InputError


@dataclass(frozen=True)
class Isa:
    """An instruction set with `register_count` vector registers of `lanes` 32-bit lanes each.

    `family` is "x86", "arm" or "any". `features` holds LLVM's target feature names.
    """

    name: str
    family: str
    lanes: int
    register_count: int
    features: tuple[str, ...]

    def has_feature(self, feature: str) -> bool:
        return feature in self.features

    @property
    def has_vnni(self) -> bool:
        """Whether the x86 VNNI dot product instructions are available."""
        return self.has_feature("avx512vnni") or self.has_feature("avxvnni")

    @property
    def has_int8_dot_product(self) -> bool:
        """Whether one instruction adds four exact byte products to each 32-bit lane."""
        return self.has_vnni or self.has_feature("dotprod")

    @property
    def uses_maddubs(self) -> bool:
        """Whether the fastest byte multiplication is `vpmaddubsw`, which saturates pair sums to int16."""
        return self.has_feature("avx2") and not self.has_vnni

    @property
    def has_mask_registers(self) -> bool:
        """Whether masked loads and stores are as cheap as those of a full vector."""
        return self.has_feature("avx512bw")


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
ISAS = (
    Isa("avx512vnni", family="x86", lanes=16, register_count=32, features=_AVX512),
    Isa("avxvnni", family="x86", lanes=8, register_count=16, features=(*_AVX2, "avxvnni")),
    Isa("avx2", family="x86", lanes=8, register_count=16, features=_AVX2),
    Isa("neon-dot", family="arm", lanes=4, register_count=32, features=("neon", "dotprod")),
    Isa("neon", family="arm", lanes=4, register_count=32, features=("neon",)),
    Isa("portable", family="any", lanes=4, register_count=16, features=()),
)
"""The supported instruction sets, fastest first."""


@functools.cache
def _detect_host_features() -> frozenset[str]:
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return frozenset(("neon", "dotprod") if _has_arm_dot_product() else ("neon",))
    if machine in ("x86_64", "amd64"):
        import llvmlite.binding

        return frozenset(
            name for name, present in llvmlite.binding.get_host_cpu_features().items() if present
        )
    return frozenset()


def _has_arm_dot_product() -> bool:
    """Return whether the CPU is known to have the ARM dot product instructions.

    LLVM reads /proc/cpuinfo, which describes the host CPU under emulation, whereas NumPy queries the OS
    kernel. NumPy's feature table is private. Without it, qrun uses baseline NEON, with identical results.
    """
    try:
        from numpy._core._multiarray_umath import __cpu_features__

        return __cpu_features__["ASIMDDP"] is True
    except ImportError, LookupError, TypeError:
        return False


def get_available_isas() -> list[Isa]:
    """Return the instruction sets that the host CPU supports, fastest first."""
    host_features = _detect_host_features()
    has_vbmi = "avx512vbmi" in host_features
    return [
        replace(isa, features=(*isa.features, "avx512vbmi")) if isa.has_mask_registers and has_vbmi else isa
        for isa in ISAS
        if host_features.issuperset(isa.features)
    ]


def select_isa() -> Isa:
    """Return the instruction set that QRUN_ISA names, or the fastest available one if it is unset."""
    available = get_available_isas()
    requested_name = os.environ.get("QRUN_ISA")
    for isa in available:
        if not requested_name or isa.name == requested_name:
            return isa
    is_known = any(isa.name == requested_name for isa in ISAS)
    reason = "this CPU lacks" if is_known else "is not a known instruction set"
    raise InputError(
        f"QRUN_ISA is {requested_name!r}, which {reason}.",
        f"Unset it, or choose one of {', '.join(isa.name for isa in available)}.",
    )
