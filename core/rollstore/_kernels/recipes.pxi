# Puts the columns of a sample together from the slots of its steps, as the units of _selection do.

@cython.final
cdef class Recipe:
    """For single records, n-step returns or slices, from the arrays of one pool."""

    cdef readonly Py_ssize_t length
    cdef list arrays, of_last_step
    cdef bint folds
    cdef cnp.ndarray rewards, terminated, powers
    cdef int return_type
    cdef Py_ssize_t return_place, discount_place

    def __init__(self, arrays, length=1, folds=False):
        """With `folds`, each array gives all steps of a window, and otherwise one."""
        self.arrays, self.length, self.folds = arrays, length, folds
        self.of_last_step = [False] * len(arrays)

    def add_returns(self, of_last_step, return_place, discount_place, rewards, terminated, powers, dtype):
        """The discounted sums of the rewards, and the discounts, take the places of arrays that are None."""
        self.return_place, self.discount_place = return_place, discount_place
        self.of_last_step, self.rewards, self.terminated = of_last_step, rewards, terminated
        self.powers, self.return_type = contiguous(powers, cnp.NPY_FLOAT64), dtype.num

    cdef int cook(self, cnp.ndarray slots, list columns) except -1:
        """`slots` is [length, count]."""
        cdef Py_ssize_t field, count = slots.shape[1], filled = 0
        cdef cnp.ndarray array, column, by_window = slots
        cdef const int64_t* last = integers(slots) + (self.length - 1) * count
        cdef const int64_t* indices
        if self.folds:
            by_window = cnp.PyArray_NewCopy(cnp.PyArray_SwapAxes(slots, 0, 1), cnp.NPY_CORDER)
        cdef Copy* copies = new_copies(len(self.arrays))
        try:
            for field in range(len(self.arrays)):
                array = <cnp.ndarray> self.arrays[field]
                column = None if array is None else empty_like(array, count, self.length if self.folds else 0)
                columns.append(column)
                if column is not None:
                    indices = last if self.of_last_step[field] else integers(by_window)
                    copies[filled] = Copy(array.data, column.data, width_of(array), indices)
                    filled += 1
            run_copies(copies, filled, count * self.length if self.folds else count)
        finally:
            PyMem_Free(copies)
        if self.rewards is not None:
            self.cook_returns(integers(slots), count, columns)
        return 0

    cdef int cook_returns(self, const int64_t* slots, Py_ssize_t count, list columns) except -1:
        cdef Py_ssize_t parts = width_of(self.rewards) // cnp.PyArray_ITEMSIZE(self.rewards), i, part, step, taken
        cdef cnp.ndarray totals = vector(count * parts, cnp.NPY_FLOAT64), discounts = vector(count, cnp.NPY_FLOAT64)
        cdef const double* powers = doubles(self.powers)
        cdef double total
        for i in range(count):
            prefetch(self.rewards.data + slots[i] * width_of(self.rewards))
        for i in range(count):
            taken = 1
            while taken < self.length and slots[taken * count + i] != slots[(taken - 1) * count + i]:
                taken += 1
            for part in range(parts):
                total = 0
                for step in range(taken):
                    total += powers[step] * number_at(self.rewards, slots[step * count + i] * parts + part)
                doubles(totals)[i * parts + part] = total
            ended = self.terminated is not None and number_at(self.terminated, slots[(taken - 1) * count + i]) != 0
            doubles(discounts)[i] = 0 if ended else powers[taken]
        if self.return_place >= 0:
            columns[self.return_place] = narrowed(totals, empty_of(self.rewards, count, self.return_type))
        columns[self.discount_place] = narrowed(discounts, vector(count, self.return_type))
        return 0


cdef cnp.ndarray empty_of(cnp.ndarray array, Py_ssize_t count, int type_number):
    """For `count` items of the array's shape."""
    cdef cnp.npy_intp shape[66]
    memcpy(shape, array.shape, array.ndim * sizeof(cnp.npy_intp))
    shape[0] = count
    return cnp.PyArray_EMPTY(array.ndim, shape, type_number, 0)


cdef cnp.ndarray narrowed(cnp.ndarray values, cnp.ndarray target):
    """Fills a target of float32 or float64."""
    cdef Py_ssize_t i
    if cnp.PyArray_TYPE(target) == cnp.NPY_FLOAT64:
        memcpy(target.data, values.data, values.shape[0] * sizeof(double))
    else:
        for i in range(values.shape[0]):
            (<float*> target.data)[i] = <float> doubles(values)[i]
    return target
