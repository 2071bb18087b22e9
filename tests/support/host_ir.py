"""Host functions written in LLVM IR, for testing the lifter and the check with no compiler."""

from builder._check.compare import check_plan
from builder._lift.host import HostFunction, lift
from builder._lift.llvm_text import Module
from runtime._formats.plan import Function
from runtime._formats.signature import ScalarRule, Signature

DTYPES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64", "i1": "bool"}
PARAM_BYTES = 64
FUNCTIONS = (Function("kernel", (PARAM_BYTES,), (1, 1, 1), 0, 0, 0, 0, 0, None),)
# The kernel's one parameter is the buffer %out.
LAUNCH = "call i32 @_cudaLaunchKernelEx(ptr %config, ptr %kernel, ptr %params)"
_MODULE = """
@kernels_kernel = internal global ptr null
declare i32 @_cudaLaunchKernelEx(ptr, ptr, ptr)
{declarations}
define i32 @entry({parameters}) {{
start:
  %out = alloca [64 x i8], align 64
  %params = alloca [1 x ptr], align 8
  %config = alloca [56 x i8], align 8
  store [6 x i32] [i32 1, i32 1, i32 1, i32 1, i32 1, i32 1], ptr %config
  store ptr %out, ptr %params
  %kernel = load ptr, ptr @kernels_kernel
{body}
  ret i32 0
}}
"""


def host_function(body, declarations="", **parameters):
    """Each keyword is a scalar argument and its LLVM type. Gives the function and its signature."""
    body = "\n".join(
        line.strip() if line.endswith(":") else f"  {line}" for line in body.split("\n")
    )
    listed = ", ".join(f"{kind} %{name}" for name, kind in parameters.items())
    text = _MODULE.format(declarations=declarations, parameters=listed, body=body)
    rules = [ScalarRule(n, DTYPES.get(k, k), None, None, None, 1) for n, k in parameters.items()]
    host = HostFunction(Module(text), "entry", [(f"{name}.value",) for name in parameters])
    return host, Signature((), (), tuple(rules), (), (), (), "")


def lift_and_check(host, signature):
    program, _ = lift(host, signature)
    return program, check_plan(host, signature, program, FUNCTIONS)
