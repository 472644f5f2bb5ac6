# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The one compiled module. twins.py says what its functions do."""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_INCREF
from libc.math cimport INFINITY, NAN, isnan
from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t
from libc.string cimport memcpy
from numpy.random cimport bitgen_t

import numpy as np

cnp.import_array()

include "arrays.pxi"
include "trees.pxi"
include "gather.pxi"
include "draws.pxi"
include "stage.pxi"
include "odds.pxi"
include "recipes.pxi"
include "ring.pxi"
