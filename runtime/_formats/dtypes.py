"""Element types and the ways people spell them."""

from __future__ import annotations

from .._records import Record


class DType(Record):
    name: str
    number: int  # part of the bundle format: never renumber
    bits: int
    dlpack_code: int

    @property
    def is_float(self) -> bool:
        return self.name[0] == "f" or self.name == "bf16"

    @property
    def array_name(self) -> str:
        """What torch and NumPy call it, if they have it."""
        family = {"i": "int", "u": "uint", "f": "float"}.get(self.name[0], "bfloat")
        return _ARRAY_NAMES.get(self.name, f"{family}{self.bits}")

    @property
    def integer_range(self) -> tuple[int, int]:
        if self.name == "bool":
            return 0, 1
        if self.name[0] == "u":
            return 0, (1 << self.bits) - 1
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1


_ARRAY_NAMES = {
    "bool": "bool",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn_x2",
}
_TABLE = (
    (DType("bool", 1, 8, 6), "boolean"),
    (DType("i8", 2, 8, 0), "int8"),
    (DType("i16", 3, 16, 0), "int16 short"),
    (DType("i32", 4, 32, 0), "int32 int"),
    (DType("i64", 5, 64, 0), "int64 long"),
    (DType("u8", 6, 8, 1), "uint8"),
    (DType("u16", 7, 16, 1), "uint16"),
    (DType("u32", 8, 32, 1), "uint32"),
    (DType("u64", 9, 64, 1), "uint64"),
    (DType("f16", 10, 16, 2), "float16 fp16 half"),
    (DType("bf16", 11, 16, 4), "bfloat16"),
    (DType("f32", 12, 32, 2), "float32 fp32 float"),
    (DType("f64", 13, 64, 2), "float64 fp64 double"),
    (DType("f8e4m3", 14, 8, 10), "fp8 e4m3 e4m3fn f8e4m3fn fp8e4m3 fp8e4m3fn float8e4m3fn"),
    (DType("f8e5m2", 15, 8, 12), "e5m2 fp8e5m2 float8e5m2"),
    (DType("f8e8m0", 16, 8, 14), "e8m0 f8e8m0fnu fp8e8m0 float8e8m0fnu"),
    (DType("f4e2m1", 17, 4, 17), "fp4 e2m1 f4e2m1fn fp4e2m1 float4e2m1fn float4e2m1fnx2"),
    (DType("i4", 18, 4, 0), "int4"),
    (DType("f6e2m3", 19, 6, 15), "e2m3 f6e2m3fn fp6e2m3 float6e2m3fn"),
    (DType("f6e3m2", 20, 6, 16), "e3m2 f6e3m2fn fp6e3m2 float6e3m2fn"),
)

DTYPES = {dtype.name: dtype for dtype, _ in _TABLE}
SCALAR_DTYPES = tuple(
    name for name, dtype in DTYPES.items() if dtype.bits >= 8 and name[:2] != "f8"
)
BY_NUMBER = {dtype.number: dtype for dtype in DTYPES.values()}
BY_DLPACK = {(dtype.dlpack_code, dtype.bits): dtype for dtype in DTYPES.values()}
SPELLINGS = {word: dtype for dtype, words in _TABLE for word in (dtype.name, *words.split())}
LIBRARY_PREFIXES = ("torch", "cutlass", "cute", "numpy", "np", "cupy", "jnp")


def find_dtype(spelling: object) -> DType | None:
    """The dtype that a name or a framework's dtype object stands for."""
    if isinstance(spelling, DType):
        return spelling
    if spelling is float or spelling is int:  # As in NumPy and torch. The words mean C's types.
        return DTYPES["f64" if spelling is float else "i64"]
    text = spelling.__name__ if isinstance(spelling, type) else str(spelling)
    prefix, _, word = text.rpartition(".")
    if prefix and prefix not in LIBRARY_PREFIXES:
        return None
    return SPELLINGS.get(word.lower().replace("_", ""))
