"""The base of the small values that every call makes by the dozen."""

from msgspec import Struct
from msgspec.structs import replace as replace


class Value(Struct, frozen=True, array_like=True, gc=False):
    """Made, read and freed several times faster than a named tuple. In JSON it is the list of its fields.

    The garbage collector does not see it, so nothing that it holds may refer back to it.
    """
