"""Check the owner and the access control list of a directory on Windows."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_void_p, wintypes
from pathlib import Path

assert sys.platform == "win32"

_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)

_SE_FILE_OBJECT = 1
_OWNER_AND_DACL_SECURITY_INFORMATION = 0x1 | 0x4
_CURRENT_PROCESS = c_void_p(-1)
_TOKEN_QUERY = 0x8
_TOKEN_USER = 1
_ACCESS_ALLOWED_ACE_TYPE = 0
_ACCESS_DENIED_ACE_TYPE = 1
# FILE_ADD_FILE, FILE_ADD_SUBDIRECTORY, FILE_DELETE_CHILD, DELETE, WRITE_DAC, WRITE_OWNER, GENERIC_ALL and
# GENERIC_WRITE. On an entry that inherits them, the first two are FILE_WRITE_DATA and FILE_APPEND_DATA.
_WRITE_ACCESS_MASK = 0x2 | 0x4 | 0x40 | 0x1_0000 | 0x4_0000 | 0x8_0000 | 0x1000_0000 | 0x4000_0000
# SYSTEM and Administrators correspond to root. CREATOR OWNER and OWNER RIGHTS stand for the owner.
_TRUSTED_SIDS = frozenset(("S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"))


class _Acl(ctypes.Structure):
    _fields_ = (("revision", wintypes.WORD), ("size", wintypes.WORD), ("ace_count", wintypes.WORD))


class _Ace(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_ubyte),
        ("flags", ctypes.c_ubyte),
        ("size", wintypes.WORD),
        ("mask", wintypes.DWORD),
        ("sid_start", wintypes.DWORD),
    )


def is_private_directory(directory: Path) -> bool:
    """Return whether only this user and administrators can write to `directory`.

    Raises OSError if the security descriptor cannot be read.
    """
    owner = c_void_p()
    acl = ctypes.POINTER(_Acl)()
    descriptor = c_void_p()
    error_code = _advapi32.GetNamedSecurityInfoW(
        str(directory),
        _SE_FILE_OBJECT,
        _OWNER_AND_DACL_SECURITY_INFORMATION,
        byref(owner),
        None,
        byref(acl),
        None,
        byref(descriptor),
    )
    if error_code:
        raise ctypes.WinError(error_code)
    try:
        if not owner or not acl:  # A null DACL, as on FAT, grants everyone full access.
            return False
        return {_format_sid(owner), *_iterate_writers(acl.contents)} <= {_get_user_sid(), *_TRUSTED_SIDS}
    finally:
        _kernel32.LocalFree(descriptor)


def _iterate_writers(acl: _Acl) -> Iterator[str | None]:
    """Yield each SID that `acl` grants write access, and None for an entry of an unknown type."""
    for index in range(acl.ace_count):
        pointer = ctypes.POINTER(_Ace)()
        _check_result(_advapi32.GetAce(byref(acl), index, byref(pointer)))
        ace = pointer.contents
        if ace.type != _ACCESS_DENIED_ACE_TYPE and ace.mask & _WRITE_ACCESS_MASK:
            sid = c_void_p(ctypes.addressof(ace) + _Ace.sid_start.offset)
            yield _format_sid(sid) if ace.type == _ACCESS_ALLOWED_ACE_TYPE else None


@functools.cache
def _get_user_sid() -> str:
    token = wintypes.HANDLE()
    size = wintypes.DWORD()
    _check_result(_advapi32.OpenProcessToken(_CURRENT_PROCESS, _TOKEN_QUERY, byref(token)))
    try:
        token_user = (c_void_p * 32)()  # TOKEN_USER starts with a pointer to its SID of at most 68 bytes.
        _check_result(
            _advapi32.GetTokenInformation(
                token, _TOKEN_USER, token_user, ctypes.sizeof(token_user), byref(size)
            )
        )
        return _format_sid(c_void_p(token_user[0]))
    finally:
        _kernel32.CloseHandle(token)


def _format_sid(sid: c_void_p) -> str:
    text = wintypes.LPWSTR()
    _check_result(_advapi32.ConvertSidToStringSidW(sid, byref(text)))
    try:
        return str(text.value)
    finally:
        _kernel32.LocalFree(text)


def _check_result(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
