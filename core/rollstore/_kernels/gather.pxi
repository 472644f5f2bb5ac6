# Copies items out of many arrays at once. Random items wait for memory, so they are asked for ahead.

cdef enum:
    CACHE_LINE = 64
    SHORT_ITEM = 256  # bytes. Of a longer one, the processor fetches the rest by itself.
    BYTES_WORTH_THE_GIL = 1 << 17


cdef struct Copy:
    const char* source
    char* target
    Py_ssize_t width  # of an item, in bytes
    const int64_t* indices


cdef inline void copy_item(char* target, const char* source, Py_ssize_t width) noexcept nogil:
    # A constant size compiles to one move, which saves a call.
    cdef Py_ssize_t done = 0
    if 16 <= width <= SHORT_ITEM:
        while done < width - 16:
            memcpy(target + done, source + done, 16)
            done += 16
        memcpy(target + width - 16, source + width - 16, 16)
    elif width == 4:
        memcpy(target, source, 4)
    elif width == 8:
        memcpy(target, source, 8)
    elif width == 1:
        target[0] = source[0]
    else:
        memcpy(target, source, width)


cdef inline void prefetch_item(const char* item, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t offset = CACHE_LINE
    prefetch(item)
    if width > 8:
        width = min(width, SHORT_ITEM)
        while offset < width - 1:
            prefetch(item + offset)
            offset += CACHE_LINE
        prefetch(item + width - 1)


cdef void copy_items(const Copy* copies, Py_ssize_t arrays, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, array
    cdef Copy copy
    for array in range(arrays):
        copy = copies[array]
        for i in range(min(AHEAD, count)):
            prefetch_item(copy.source + copy.indices[i] * copy.width, copy.width)
    for array in range(arrays):
        copy = copies[array]
        for i in range(count):
            if i + AHEAD < count:
                prefetch_item(copy.source + copy.indices[i + AHEAD] * copy.width, copy.width)
            copy_item(copy.target + i * copy.width, copy.source + copy.indices[i] * copy.width, copy.width)


cdef void run_copies(const Copy* copies, Py_ssize_t arrays, Py_ssize_t count) noexcept:
    """Other threads may run meanwhile, unless taking the GIL back could cost more than the copies."""
    cdef Py_ssize_t array, width = 0
    for array in range(arrays):
        width += copies[array].width
    if width * count < BYTES_WORTH_THE_GIL:
        copy_items(copies, arrays, count)
    else:
        with nogil:
            copy_items(copies, arrays, count)


cdef Py_ssize_t width_of(cnp.ndarray array) noexcept:
    cdef Py_ssize_t axis, width = cnp.PyArray_ITEMSIZE(array)
    for axis in range(1, array.ndim):
        width *= array.shape[axis]
    return width


cdef cnp.ndarray empty_like(cnp.ndarray array, Py_ssize_t count, Py_ssize_t steps):
    """For `count` items of the array, or with `steps` for `count` windows of that many."""
    cdef cnp.npy_intp shape[66]
    cdef int axis, more = steps > 0
    shape[0], shape[1] = count, steps
    for axis in range(1, array.ndim):
        shape[axis + more] = array.shape[axis]
    cdef cnp.dtype dtype = array.descr
    Py_INCREF(dtype)  # NumPy takes this reference over
    return PyArray_Empty(array.ndim + more, shape, dtype, 0)


cdef Copy* new_copies(Py_ssize_t count) except NULL:
    cdef Copy* copies = <Copy*> PyMem_Malloc(count * sizeof(Copy))
    if copies == NULL:
        raise MemoryError
    return copies


def gather(arrays, slots):
    cdef list sources = list(arrays), results = []
    cdef cnp.ndarray source, result, indices
    cdef Py_ssize_t plain = 0
    if not sources:
        return results
    indices = checked_indices(slots, min([len(source) for source in sources]))
    cdef Copy* copies = new_copies(len(sources))
    try:
        for source in sources:
            if holds_objects(source.descr) or not cnp.PyArray_ISCARRAY_RO(source):
                results.append(source.take(indices, 0))
                continue
            result = empty_like(source, indices.shape[0], 0)
            results.append(result)
            copies[plain] = Copy(source.data, result.data, width_of(source), integers(indices))
            plain += 1
        run_copies(copies, plain, indices.shape[0])
    finally:
        PyMem_Free(copies)
    return results
