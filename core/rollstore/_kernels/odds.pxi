# The indexes that a ring keeps up to date, in the arrays of the trees that the other reads use.

cdef cnp.ufunc POWER = np.power
cdef int POWER_OF_DOUBLES = np.power.types.index("dd->d")


cdef void raise_to(double* values, cnp.npy_intp count, double exponent) noexcept:
    """By NumPy's own loop, since the C library's `pow` may differ from that in the last bit."""
    cdef char* arguments[3]
    cdef cnp.npy_intp strides[3]
    arguments[:] = [<char*> values, <char*> &exponent, <char*> values]
    strides[:] = [sizeof(double), 0, sizeof(double)]
    POWER.functions[POWER_OF_DOUBLES](arguments, &count, strides, POWER.data[POWER_OF_DOUBLES])


@cython.final
cdef class Odds:
    """A sum tree over the rows at which a window of `length` steps starts. Without `eps`, each counts 1."""

    cdef readonly object tree
    cdef Levels levels
    cdef cnp.ndarray running, changed_blocks, block_least
    cdef bint by_mass, may_shorten, running_is_stale
    cdef Py_ssize_t length
    cdef double alpha, eps, largest_base, least
    cdef int64_t least_row

    def __init__(self, tree, length, may_shorten, alpha=0, eps=None, largest_base=0):
        self.tree, self.levels = tree, Levels(tree.levels, True)
        self.running, self.running_is_stale = np.zeros(self.levels.top_size + 1), True
        self.length, self.may_shorten, self.by_mass = length, may_shorten, eps is not None
        if self.by_mass:
            self.alpha, self.eps, self.largest_base = alpha, eps, largest_base
            self.changed_blocks, self.block_least = tree.changed_blocks, tree.block_least
            self.least, self.least_row = tree.lightest

    cdef hand_back(self):
        self.tree.leaves_were_set()
        if self.by_mass:
            self.tree.lightest = self.least, self.least_row

    cdef double total(self) noexcept:
        cdef double* running = doubles(self.running)
        cdef double total = 0
        cdef Py_ssize_t node
        if self.running_is_stale:
            for node in range(self.levels.top_size):
                total += self.levels.top[node]
                running[node + 1] = total
            self.running_is_stale = False
        return running[self.levels.top_size]

    cdef void set_leaf(self, int64_t row, double mass) noexcept:
        self.levels.leaves[row], self.running_is_stale = mass, True
        if self.by_mass:
            self.changed_blocks.data[row >> BLOCK_BITS] = True
            if NEGLIGIBLE < mass <= self.least:
                self.least, self.least_row = mass, row

    cdef void to_masses(self, double* priorities, Py_ssize_t count) noexcept:
        cdef Py_ssize_t i
        for i in range(count):
            priorities[i] = min(priorities[i] + self.eps, self.largest_base)
        raise_to(priorities, count, self.alpha)
        for i in range(count):
            priorities[i] = larger(priorities[i], NEGLIGIBLE)

    cdef void add(self, int64_t row, double priority) noexcept:
        if self.by_mass:
            self.to_masses(&priority, 1)
        self.set_leaf(row, priority if self.by_mass else 1)
        self.levels.refresh_above(&row, 1)

    cdef void remove(self, int64_t row) noexcept:
        self.set_leaf(row, 0)
        self.levels.refresh_above(&row, 1)

    cdef void reweigh(self, const int64_t* rows, double* priorities, Py_ssize_t count) noexcept:
        """It uses `priorities` up."""
        cdef Py_ssize_t i
        self.to_masses(priorities, count)
        for i in range(count):
            if self.levels.leaves[rows[i]]:
                self.set_leaf(rows[i], priorities[i])
        self.levels.refresh_above(rows, count)

    cdef tuple chances_of(self, const int64_t* rows, Py_ssize_t count, double beta):
        """The probabilities and the importance weights."""
        cdef cnp.ndarray probabilities = vector(count, cnp.NPY_FLOAT64), weights = vector(count, cnp.NPY_FLOAT64)
        cdef double mass, total = self.total()
        cdef Py_ssize_t i
        if self.levels.leaves[self.least_row] != self.least:
            self.least_row = lightest(
                self.levels.leaves,
                self.levels.size,
                <uint8_t*> self.changed_blocks.data,
                doubles(self.block_least),
                &self.least,
            )
        for i in range(count):
            mass = self.levels.leaves[rows[i]]
            doubles(probabilities)[i], doubles(weights)[i] = mass / total, min(self.least, mass) / mass
        raise_to(doubles(weights), count, beta)
        return probabilities, weights


@cython.final
cdef class Largest:
    """The largest priority, which a record gets if it is written without one."""

    cdef Levels levels
    cdef double known
    cdef int64_t node  # of the top level, in which `known` was seen

    def __init__(self, tree):
        self.levels, self.known = Levels(tree.levels, False), NAN

    cdef double value(self) noexcept:
        cdef int64_t node
        if self.levels.top[self.node] != self.known:
            self.known = -INFINITY
            for node in range(self.levels.top_size):
                if self.levels.top[node] >= self.known:
                    self.known, self.node = self.levels.top[node], node
        return self.known

    cdef void set(self, const int64_t* rows, const double* priorities, Py_ssize_t count) noexcept:
        cdef Py_ssize_t i
        for i in range(count):
            self.levels.leaves[rows[i]] = priorities[i]
            if priorities[i] >= self.known:
                self.known, self.node = priorities[i], rows[i] >> (BITS * self.levels.depth)
        self.levels.refresh_above(rows, count)
