# The host's share of a large uniform sample, which is all that a buffer on a device waits for.


def random_ranks(rng, Py_ssize_t n, int64_t count, int64_t first=0):
    cdef bitgen_t* bits = <bitgen_t*> PyCapsule_GetPointer(rng.bit_generator.capsule, "BitGenerator")
    cdef cnp.ndarray ranks = vector(n, cnp.NPY_INT64)
    cdef int64_t* drawn = integers(ranks)
    cdef Py_ssize_t i
    for i in range(n):
        drawn[i] = first + <int64_t> (bits.next_double(bits.state) * count)
    return ranks


def count_uses(cnp.ndarray uses, rows):
    cdef int32_t* counts = <int32_t*> pointer(uses, cnp.NPY_INT32)
    cdef cnp.ndarray indices = checked_indices(rows, uses.shape[0])
    cdef const int64_t* at = integers(indices)
    cdef Py_ssize_t i, total = indices.shape[0]
    for i in range(total):
        if i + 2 * AHEAD < total:
            prefetch(counts + at[i + 2 * AHEAD])
        counts[at[i]] += 1
