# Pointers into NumPy arrays. Whoever keeps a pointer must keep its array too.

cdef enum:
    AHEAD = 32  # how many random reads are asked for before they are needed

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void* address) noexcept nogil
    object PyArray_Empty(int axes, cnp.npy_intp* shape, cnp.dtype dtype, int fortran)
    bint holds_objects "PyDataType_REFCHK"(cnp.dtype dtype)


cdef void* pointer(cnp.ndarray array, int type_number) except? NULL:
    """NULL for None."""
    if array is None:
        return NULL
    if not cnp.PyArray_ISCARRAY(array) or not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number):
        raise TypeError(f"a kernel cannot work in place on this array of {array.dtype}")
    return cnp.PyArray_DATA(array)


cdef inline cnp.ndarray contiguous(values, int type_number):
    return cnp.PyArray_FROMANY(values, type_number, 1, 1, cnp.NPY_ARRAY_IN_ARRAY)


cdef inline cnp.ndarray vector(cnp.npy_intp count, int type_number):
    return cnp.PyArray_EMPTY(1, &count, type_number, 0)


cdef inline int64_t* integers(cnp.ndarray array) noexcept:
    return <int64_t*> cnp.PyArray_DATA(array)


cdef inline double* doubles(cnp.ndarray array) noexcept:
    return <double*> cnp.PyArray_DATA(array)


cdef cnp.ndarray checked_indices(indices, Py_ssize_t size):
    """A copy in which negative ones count from the end, as in NumPy."""
    cdef cnp.ndarray given = contiguous(indices, cnp.NPY_INT64)
    cdef cnp.ndarray checked = vector(given.shape[0], cnp.NPY_INT64)
    cdef int64_t index
    cdef Py_ssize_t i
    for i in range(given.shape[0]):
        index = integers(given)[i]
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of bounds for size {size}")
        integers(checked)[i] = index + size if index < 0 else index
    return checked


cdef inline cnp.ndarray matrix(cnp.npy_intp rows, cnp.npy_intp columns):
    cdef cnp.npy_intp shape[2]
    shape[:] = [rows, columns]
    return cnp.PyArray_EMPTY(2, shape, cnp.NPY_INT64, 0)


READABLE_DTYPES = frozenset(map(np.dtype, ["?", "u1", "i1", "i4", "i8", "f4", "f8"]))
"""Those that `number_at` reads."""


cdef inline double number_at(cnp.ndarray array, Py_ssize_t index) noexcept:
    """Of the flattened array."""
    cdef int kind = cnp.PyArray_TYPE(array)
    if kind == cnp.NPY_FLOAT32:
        return (<float*> array.data)[index]
    if kind == cnp.NPY_FLOAT64:
        return (<double*> array.data)[index]
    if kind == cnp.NPY_BOOL or kind == cnp.NPY_UINT8:
        return (<uint8_t*> array.data)[index]
    if kind == cnp.NPY_INT8:
        return (<int8_t*> array.data)[index]
    return (<int32_t*> array.data)[index] if cnp.PyArray_ITEMSIZE(array) == 4 else (<int64_t*> array.data)[index]


cdef inline bint is_vector(value, int type_number) noexcept:
    return cnp.PyArray_CheckExact(value) and cnp.PyArray_NDIM(value) == 1 and cnp.PyArray_TYPE(value) == type_number
