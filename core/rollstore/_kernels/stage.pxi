# Copies one record, as the user wrote it, into columns.

@cython.final
cdef class RecordWriter:
    cdef list fields
    cdef object name, kind
    cdef cnp.ndarray column
    cdef Py_ssize_t width

    def __init__(self, example, columns):
        self.kind = type(example)
        if self.kind is dict:
            self.fields = [RecordWriter(value, columns[name]) for name, value in example.items()]
            for name, field in zip(example, self.fields):
                (<RecordWriter> field).name = name
        elif np.asarray(example).dtype == columns.dtype:
            self.column, self.width = columns, width_of(columns)
        else:  # it is stored as another type, so its bytes cannot be copied
            self.kind = None

    cpdef bint put(self, value, Py_ssize_t index) except -1:
        cdef RecordWriter field
        cdef int overflow = 0
        if type(value) is not self.kind:
            return False
        if self.fields is not None:
            if len(<dict> value) != len(self.fields):
                return False
            for field in self.fields:
                if not field.put((<dict> value).get(field.name), index):
                    return False
            return True
        if not 0 <= index < self.column.shape[0]:
            raise IndexError(index)
        cdef char* target = self.column.data + index * self.width
        if cnp.PyArray_CheckExact(value):
            if not is_item_of(value, self.column):
                return False
            value = cnp.PyArray_GETCONTIGUOUS(value)
            memcpy(target, (<cnp.ndarray> value).data, self.width)
        elif type(value) is float:
            (<double*> target)[0] = value
        elif type(value) is bool:
            target[0] = value is True
        elif type(value) is int:
            (<int64_t*> target)[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
        else:
            cnp.PyArray_ScalarAsCtype(value, target)
        return not overflow


cdef bint is_item_of(cnp.ndarray value, cnp.ndarray column) except -1:
    cdef int axis
    if value.ndim + 1 != column.ndim or (value.descr is not column.descr and value.descr != column.descr):
        return False
    for axis in range(value.ndim):
        if value.shape[axis] != column.shape[axis + 1]:
            return False
    return True
