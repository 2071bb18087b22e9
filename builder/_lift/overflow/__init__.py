"""Makes a plan refuse a call in which the host function's arithmetic on sizes overflows.

LLVM's integers have no sign, and a sum that wraps on the way may still end up right. So a value is
judged where something reads it as a number: a division, a comparison, a widening or a launch. There
the sums, products, left shifts and truncations that led to it must give what unbounded integers
would. A wrong value refuses the call only if a launch or a branch then depends on it.
"""
