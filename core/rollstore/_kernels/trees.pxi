# The trees of _tables/trees.py. Loops go level by level, so that the cache misses of all rows overlap.

cdef enum:
    BITS = 3
    WIDTH = 8
    BLOCK_BITS = 8
    MOST_LEVELS = 22

cdef double NEGLIGIBLE = 1e-290


cdef inline double larger(double a, double b) noexcept nogil:
    return a if a > b else b


cdef inline double sum_of(const double* c) noexcept nogil:
    return ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]))


cdef inline double largest_of(const double* c) noexcept nogil:
    return larger(
        larger(larger(c[0], c[1]), larger(c[2], c[3])), larger(larger(c[4], c[5]), larger(c[6], c[7]))
    )


@cython.final
cdef class Levels:
    cdef list arrays
    cdef double* level[MOST_LEVELS]
    cdef double* leaves
    cdef double* top
    cdef Py_ssize_t depth, size, top_size
    cdef bint summing

    def __cinit__(self, list arrays, bint summing):
        self.arrays, self.summing, self.depth = arrays, summing, len(arrays) - 1
        for height in range(self.depth + 1):
            self.level[height] = <double*> pointer(arrays[height], cnp.NPY_FLOAT64)
        self.leaves, self.size = self.level[0], len(arrays[0])
        self.top, self.top_size = self.level[self.depth], len(arrays[self.depth])

    cdef void prefetch_above(self, int64_t row) noexcept:
        cdef Py_ssize_t height
        for height in range(min(self.depth, 2)):  # the levels above those stay in the cache
            prefetch(self.level[height] + (row >> (BITS * height)))

    cdef void refresh_above(self, const int64_t* rows, Py_ssize_t count) noexcept:
        cdef Py_ssize_t height, i
        cdef int64_t node, done
        cdef const double* children
        for height in range(1, self.depth + 1):
            done = -1
            for i in range(count):
                node = rows[i] >> (BITS * height)
                if node != done:
                    children = self.level[height - 1] + node * WIDTH
                    self.level[height][node] = sum_of(children) if self.summing else largest_of(children)
                    done = node

    cdef void locate(self, const double* running, double* masses, int64_t* nodes, Py_ssize_t count) noexcept:
        """It uses `masses` up."""
        cdef Py_ssize_t span = self.top_size, half, height, i, child, lane
        cdef double before[WIDTH]
        cdef const double* children
        for i in range(count):
            nodes[i] = 0
        while span > 1:  # a binary search without branches
            half = span >> 1
            for i in range(count):
                nodes[i] += half & -<int64_t> (running[nodes[i] + half] <= masses[i])
            span -= half
        for i in range(count):
            masses[i] -= running[nodes[i]]
        before[0] = 0
        for height in range(self.depth - 1, -1, -1):
            for i in range(min(AHEAD, count)):
                prefetch(self.level[height] + nodes[i] * WIDTH)
            for i in range(count):
                if i + AHEAD < count:
                    prefetch(self.level[height] + nodes[i + AHEAD] * WIDTH)
                children, lane = self.level[height] + nodes[i] * WIDTH, 0
                for child in range(1, WIDTH):
                    before[child] = before[child - 1] + children[child - 1]
                    lane += before[child] <= masses[i]
                masses[i] -= before[lane]
                nodes[i] = nodes[i] * WIDTH + lane
        for i in range(count):
            if self.leaves[nodes[i]] == 0:
                nodes[i] = self.filled_leaf_near(nodes[i])

    cdef int64_t filled_leaf_near(self, int64_t leaf) noexcept:
        cdef int64_t other
        for other in range(leaf, -1, -1):
            if self.leaves[other]:
                return other
        for other in range(leaf, self.size):
            if self.leaves[other]:
                return other
        return leaf


def set_leaves(list levels, rows, values, bint summing):
    cdef Levels tree = Levels(levels, summing)
    cdef cnp.ndarray leaves = checked_indices(rows, tree.size), new = contiguous(values, cnp.NPY_FLOAT64)
    cdef Py_ssize_t i
    if new.shape[0] != leaves.shape[0]:
        raise ValueError("each row needs one value")
    for i in range(leaves.shape[0]):
        tree.leaves[integers(leaves)[i]] = doubles(new)[i]
    tree.refresh_above(integers(leaves), leaves.shape[0])


def locate(list levels, cnp.ndarray running, masses):
    cdef Levels tree = Levels(levels, True)
    cdef cnp.ndarray left = contiguous(masses, cnp.NPY_FLOAT64).copy()
    cdef cnp.ndarray nodes = vector(left.shape[0], cnp.NPY_INT64)
    tree.locate(<double*> pointer(running, cnp.NPY_FLOAT64), doubles(left), integers(nodes), left.shape[0])
    return nodes


cdef int64_t lightest_in(const double* leaves, Py_ssize_t size, int64_t block, double* least) noexcept:
    cdef int64_t leaf, found = block << BLOCK_BITS
    least[0] = INFINITY
    for leaf in range(block << BLOCK_BITS, min((block + 1) << BLOCK_BITS, size)):
        if NEGLIGIBLE < leaves[leaf] < least[0]:
            least[0], found = leaves[leaf], leaf
    return found


cdef int64_t lightest(
    const double* leaves, Py_ssize_t size, uint8_t* changed, double* block_least, double* least
) noexcept:
    cdef int64_t block, best = 0
    for block in range(((size - 1) >> BLOCK_BITS) + 1):
        if changed[block]:
            lightest_in(leaves, size, block, block_least + block)
            changed[block] = False
        if block_least[block] <= block_least[best]:
            best = block
    return lightest_in(leaves, size, best, least)


def find_lightest(cnp.ndarray leaves, cnp.ndarray changed, cnp.ndarray block_least):
    cdef double least
    leaf = lightest(
        <double*> pointer(leaves, cnp.NPY_FLOAT64),
        leaves.shape[0],
        <uint8_t*> pointer(changed, cnp.NPY_BOOL),
        <double*> pointer(block_least, cnp.NPY_FLOAT64),
        &least,
    )
    return least, leaf
