"""The fast read of an array's address agrees with NumPy's public API, or is not used."""

import ctypes
import sys

import numpy as np
import pytest

from qrun.runtime.native import array_address


def assert_addresses_match(get_address):
    base = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
    read_only = np.broadcast_to(base[1, 2], (7, 5))
    for array in (base, base[1:], base[::-1, :, 3], base.T[2], base[2, 3, 4, ...], read_only, np.empty(0)):
        assert get_address(array) == array.__array_interface__["data"][0]


def test_addresses_of_arrays_and_views():
    assert_addresses_match(array_address.get_data_address)


@pytest.mark.skipif(sys.implementation.name != "cpython", reason="the fast path needs CPython")
def test_the_fast_path_is_selected_on_cpython():
    assert array_address.get_data_address is array_address._read_data_field


@pytest.mark.parametrize("shift", [-1, 1, 2, 1000])
def test_another_object_layout_falls_back_to_the_public_api(shift, monkeypatch):
    offset = object.__basicsize__ + shift * ctypes.sizeof(ctypes.c_void_p)
    monkeypatch.setattr(array_address, "_DATA_FIELD_OFFSET", offset)
    assert_addresses_match(array_address.select_address_getter())


def test_a_field_that_is_wrong_only_for_views_falls_back_to_the_public_api(monkeypatch):
    def read_base_address(array):
        return (array.base if isinstance(array.base, np.ndarray) else array).ctypes.data

    monkeypatch.setattr(array_address, "_read_data_field", read_base_address)
    assert_addresses_match(array_address.select_address_getter())
