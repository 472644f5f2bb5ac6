# Samples a private buffer as it will be once its staged records are stored. See _engine/preview.py.
#
# The caller holds the buffer's lock. No Python code runs while something is half changed, so no signal
# handler does either.

cdef enum:
    # In place of the id of the following step, as in _format/state/episodes.py.
    NOT_YET = -1
    ENDS_HERE = -2


@cython.final
cdef class Ring:
    """The rows from `first` up to `end` are all visible, and the id of each is its row plus `shift`."""

    cdef readonly Py_ssize_t seen  # how many staged records it shows
    cdef readonly list sampled, prioritized  # arrays of rows, if they are to be noted
    cdef list arrays, odds
    cdef object rng
    cdef bitgen_t* bits
    cdef bint closed
    cdef int64_t first, end, shift, row_limit, capacity, min_size, next_slot, slot_limit
    cdef int32_t* slot
    cdef int32_t* uses
    cdef int64_t* version
    cdef int64_t* episode
    cdef int64_t* previous
    cdef int64_t* following
    cdef double* priority
    cdef Largest largest
    # The stage
    cdef list staged, stored, flags, keys
    cdef int64_t* staged_version
    cdef double* staged_priority
    cdef object running_under
    cdef dict running_before, last_row

    def __init__(self, rng, rows, shift, capacity, min_size, slot, uses, priority, version, links, largest):
        """A column that is None has its default in all rows. `links` are those of episodes."""
        self.rng = rng
        self.bits = <bitgen_t*> PyCapsule_GetPointer(rng.bit_generator.capsule, "BitGenerator")
        self.first, self.end, self.row_limit = rows.start, rows.stop, len(slot) - 1
        self.shift, self.capacity, self.min_size = shift, capacity, min_size
        self.arrays, self.odds = [slot, uses, priority, version, links], []
        self.slot, self.uses = <int32_t*> pointer(slot, cnp.NPY_INT32), <int32_t*> pointer(uses, cnp.NPY_INT32)
        self.priority = <double*> pointer(priority, cnp.NPY_FLOAT64)
        self.version = <int64_t*> pointer(version, cnp.NPY_INT64)
        if links is not None:
            self.episode = <int64_t*> pointer(links[0], cnp.NPY_INT64)
            self.previous = <int64_t*> pointer(links[1], cnp.NPY_INT64)
            self.following = <int64_t*> pointer(links[2], cnp.NPY_INT64)
        if priority is not None:
            self.largest = Largest(largest)

    def follow(self, staged, stored, spare_slots, flags, versions, priorities, keys, running_under):
        """Show the records of this stage too. `running_under` gives a key's episode and last step."""
        self.staged, self.stored, self.flags, self.keys = staged, stored, flags, keys
        self.next_slot, self.slot_limit = spare_slots.start, spare_slots.stop
        self.arrays += [versions, priorities]
        self.staged_version = <int64_t*> pointer(versions, cnp.NPY_INT64)
        self.staged_priority = <double*> pointer(priorities, cnp.NPY_FLOAT64)
        self.running_under, self.running_before, self.last_row = running_under, {}, {}

    def keep(self, Odds odds):
        self.odds.append(odds)

    def note_rows(self, bint sampled, bint prioritized):
        self.sampled, self.prioritized = [] if sampled else None, [] if prioritized else None

    def close(self):
        self.closed = True
        for odds in self.odds:
            (<Odds> odds).hand_back()

    cdef bint catch_up(self, Py_ssize_t staged) except -1:
        """False if it cannot show them all."""
        cdef Py_ssize_t index
        if self.closed or (self.seen < staged and self.keys is None):
            return False
        for index in range(self.seen, staged):
            key = self.keys[index]
            if key is not None and key not in self.running_before:
                self.running_before[key] = self.running_under(key)
        while self.seen < staged and not self.closed and self.can_show(self.seen):
            self.show(self.seen)
            self.seen += 1
        return self.seen >= staged and not self.closed

    cdef bint can_show(self, Py_ssize_t index) noexcept:
        cdef double priority = self.staged_priority[index]
        return (
            self.end < self.row_limit
            and (self.end - self.first == self.capacity or self.next_slot < self.slot_limit)
            and (self.priority != NULL or isnan(priority) or priority == 1)
            and (self.version != NULL or self.staged_version[index] < 0)
            and (self.episode != NULL or self.keys[index] is None)
        )

    cdef int show(self, Py_ssize_t index) except -1:
        cdef int64_t row = self.end
        cdef double priority = self.staged_priority[index]
        cdef cnp.ndarray stored
        cdef Py_ssize_t field, width
        if self.priority != NULL:
            self.priority[row] = self.largest.value() if isnan(priority) else priority
            self.largest.set(&row, self.priority + row, 1)
        if self.end - self.first == self.capacity:
            self.slot[row] = self.evict_oldest()
        else:
            self.slot[row] = self.next_slot
            self.next_slot += 1
        self.end += 1
        for field in range(len(self.stored)):
            stored = <cnp.ndarray> self.stored[field]
            width = width_of(stored)
            copy_item(
                stored.data + self.slot[row] * width, (<cnp.ndarray> self.staged[field]).data + index * width, width
            )
        if self.staged_version[index] >= 0:
            self.version[row] = self.staged_version[index]
        if self.keys[index] is not None:
            self.link(row, index, self.keys[index])
        for odds in self.odds:
            self.complete_windows(<Odds> odds, row)
        return 0

    cdef int32_t evict_oldest(self) noexcept:
        """Returns its slot."""
        cdef int64_t row = self.first
        cdef double none = -INFINITY
        for odds in self.odds:
            (<Odds> odds).remove(row)
        if self.priority != NULL:
            self.largest.set(&row, &none, 1)
        self.first += 1
        return self.slot[row]

    cdef int link(self, int64_t row, Py_ssize_t index, key) except -1:
        cdef int64_t step = row + self.shift, episode = step, previous = -1, before
        last_row = self.last_row.get(key)
        if last_row is not None:
            before = last_row
            if self.following[before] != ENDS_HERE:
                episode, previous = self.episode[before], before + self.shift
        elif self.running_before[key] is not None:
            episode, previous = <tuple> self.running_before[key]
        self.last_row[key] = row
        self.episode[row], self.previous[row], self.following[row] = episode, previous, NOT_YET
        for flag in self.flags:
            if number_at(<cnp.ndarray> flag, index):
                self.following[row] = ENDS_HERE
        before = self.row_before(row)
        if before >= 0:
            self.following[before] = step
        return 0

    cdef inline int64_t row_before(self, int64_t row) noexcept:
        """In its episode, or -1."""
        if self.previous == NULL or self.previous[row] < self.first + self.shift:
            return -1
        return self.previous[row] - self.shift

    cdef inline int64_t row_after(self, int64_t row) noexcept:
        """In its episode. The last step repeats."""
        return row if self.following == NULL or self.following[row] < 0 else self.following[row] - self.shift

    cdef void complete_windows(self, Odds odds, int64_t row) noexcept:
        """Those that end at this new row can now be drawn."""
        cdef bint ends_all = odds.may_shorten and (self.following == NULL or self.following[row] == ENDS_HERE)
        cdef Py_ssize_t steps = 1
        while row >= 0 and steps <= odds.length:
            if ends_all or steps == odds.length:
                odds.add(row, 1 if self.priority == NULL else self.priority[row])
            row, steps = self.row_before(row), steps + 1

    def prioritize(self, ids, priorities, Py_ssize_t staged):
        """False if it changed nothing, and the log's rule has to do it."""
        if not is_vector(ids, cnp.NPY_INT64):
            return False
        if not is_vector(priorities, cnp.NPY_FLOAT64) and not is_vector(priorities, cnp.NPY_FLOAT32):
            return False
        cdef cnp.ndarray given = contiguous(priorities, cnp.NPY_FLOAT64), steps = contiguous(ids, cnp.NPY_INT64)
        cdef Py_ssize_t i, count = 0, total = steps.shape[0]
        cdef cnp.ndarray rows = vector(total, cnp.NPY_INT64), values = vector(total, cnp.NPY_FLOAT64)
        if self.priority == NULL or given.shape[0] != total or not self.catch_up(staged):
            return False
        for i in range(total):
            if not 0 <= doubles(given)[i] < INFINITY:
                return False
            if self.first + self.shift <= integers(steps)[i] < self.end + self.shift:
                integers(rows)[count], doubles(values)[count] = integers(steps)[i] - self.shift, doubles(given)[i]
                self.largest.levels.prefetch_above(integers(rows)[count])
                count += 1
        for i in range(count):
            self.priority[integers(rows)[i]] = doubles(values)[i]
        self.largest.set(integers(rows), doubles(values), count)
        for odds in self.odds:
            if (<Odds> odds).by_mass:
                for i in range(count):
                    doubles(values)[i] = self.priority[integers(rows)[i]]
                (<Odds> odds).reweigh(integers(rows), doubles(values), count)
        if self.prioritized is not None:
            self.prioritized.append(rows[:count])
        return True

    cdef double draw(self, Odds odds, int64_t* rows, Py_ssize_t count) except -1:
        """As the pickers do. Returns the total mass, which is 0 if there is nothing to draw."""
        cdef cnp.ndarray points = vector(count, cnp.NPY_FLOAT64)
        cdef double total = self.end - self.first if odds is None else odds.total()
        cdef double point
        cdef Py_ssize_t i
        if total:
            for i in range(count):
                point = self.bits.next_double(self.bits.state) * total
                if odds is None:
                    rows[i] = self.first + <int64_t> point
                else:
                    doubles(points)[i] = point if odds.by_mass else <int64_t> point
            if odds is not None:
                odds.levels.locate(doubles(odds.running), doubles(points), rows, count)
        return total

    def sample(self, Recipe recipe, Odds odds, Py_ssize_t count, double beta, Py_ssize_t staged):
        """The recipe's arrays, the metadata of the picks and the ids of all steps. None if it cannot."""
        cdef cnp.ndarray picks = vector(count, cnp.NPY_INT64), steps = matrix(count, recipe.length)
        cdef cnp.ndarray slots = matrix(recipe.length, count)
        cdef int64_t* rows = integers(picks)
        cdef list columns = [], described = []
        cdef Py_ssize_t i
        if not self.catch_up(staged) or self.end - self.first < self.min_size:
            return None
        cdef double total = self.draw(odds, rows, count)
        if not total:
            return None
        self.walk(rows, count, recipe.length, integers(steps), integers(slots))
        for i in range(count):
            if i + AHEAD < count:
                prefetch(self.uses + rows[i + AHEAD])
            self.uses[rows[i]] += 1
        if self.sampled is not None:
            self.sampled.append(picks)
        recipe.cook(slots, columns)
        self.describe(rows, count, described)
        chances = odds.chances_of(rows, count, beta) if odds is not None and odds.by_mass else (1 / total, None)
        return columns, described, chances, steps

    cdef void walk(
        self, const int64_t* rows, Py_ssize_t count, Py_ssize_t length, int64_t* steps, int64_t* slots
    ) noexcept:
        """Fills in the ids of the windows' steps as [count, length], and their slots as [length, count]."""
        cdef Py_ssize_t i, offset, total = length * count
        memcpy(slots, rows, count * sizeof(int64_t))
        for i in range(total - count):
            if self.following != NULL and i + AHEAD < count:
                prefetch(self.following + rows[i + AHEAD])
            slots[count + i] = self.row_after(slots[i])
        for offset in range(length):
            for i in range(count):
                steps[i * length + offset] = slots[offset * count + i] + self.shift
        for i in range(total):
            if i + AHEAD < total:
                prefetch(self.slot + slots[i + AHEAD])
            slots[i] = self.slot[slots[i]]

    cdef int describe(self, const int64_t* rows, Py_ssize_t count, list described) except -1:
        """Adds the ids, uses, priorities, versions, episodes and previous steps, or None for defaults."""
        cdef Copy copies[5]
        cdef void* columns[5]
        cdef int types[5]
        cdef Py_ssize_t i, filled = 0
        cdef cnp.ndarray values = vector(count, cnp.NPY_INT64)
        for i in range(count):
            integers(values)[i] = rows[i] + self.shift
        described.append(values)
        columns[:] = [self.uses, self.priority, self.version, self.episode, self.previous]
        types[:] = [cnp.NPY_INT32, cnp.NPY_FLOAT64, cnp.NPY_INT64, cnp.NPY_INT64, cnp.NPY_INT64]
        for i in range(5):
            values = None if columns[i] == NULL else vector(count, types[i])
            described.append(values)
            if values is not None:
                copies[filled] = Copy(<char*> columns[i], values.data, width_of(values), rows)
                filled += 1
        copy_items(copies, filled, count)
        return 0
