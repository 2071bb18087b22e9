/* The native evaluator of plans. interpreter.py and operations.py define what it must do. */
#include "launcher.h"

#include <math.h>

enum { STEP_LIMIT = 1 << 18 };

/* clang-format off */
#define C_LIBRARY_1(X) \
  X(sqrt) X(log) X(log2) X(log10) X(exp) X(exp2) X(sin) X(cos) X(tan) X(tanh) X(erf) \
  X(floor) X(ceil) X(trunc) X(round) X(rint)
#define C_LIBRARY_2(X) X(pow) X(fmod) X(fmin) X(fmax) X(atan2)
#define OPERATIONS(X) \
  X(move) X(select) X(add) X(sub) X(mul) X(udiv) X(urem) X(sdiv) X(srem) X(and) X(or) X(xor) \
  X(shl) X(lshr) X(ashr) X(eq) X(ne) X(ult) X(ule) X(slt) X(sle) X(ctlz) X(cttz) X(ctpop) X(sext) \
  X(add_exact) X(sub_exact) X(mul_exact) X(gcd) X(fptosi) X(fptoui) \
  X(jump) X(branch) X(require) X(encode) X(launch) \
  X(sitofp) X(uitofp) X(fpext) X(fptrunc) X(fadd) X(fsub) X(fmul) X(fdiv) X(feq) X(flt) X(fle) \
  X(fma) C_LIBRARY_1(X) C_LIBRARY_2(X)
/* clang-format on */

#define AS_ENUMERATOR(name) OP_##name,
#define AS_WORD(name) #name " "
enum { FIRST_OPERATION = OP_stop, OPERATIONS(AS_ENUMERATOR) };

PyObject *operation_names(void) {
  PyObject *text = PyUnicode_FromString("stop " OPERATIONS(AS_WORD));
  PyObject *names = text ? PyUnicode_Split(text, NULL, -1) : NULL;
  Py_XDECREF(text);
  return names;
}

static int64_t extend(uint64_t value, int bits) {
  return (int64_t)(value << (64 - bits)) >> (64 - bits);
}

static uint64_t absolute(uint64_t value) { return (int64_t)value < 0 ? -value : value; }

static uint64_t shift_count(uint64_t count, unsigned bits) {
  return count < bits ? count : count % bits;
}

static bool divide(uint64_t a, uint64_t b, int bits, bool remainder, uint64_t *result) {
  int64_t x = extend(a, bits), y = extend(b, bits);
  if (y == 0 || (y == -1 && x == extend((uint64_t)1 << (bits - 1), bits))) return false;
  if (bits <= 32) /* Several times faster on many processors. */
    *result = (uint64_t)(remainder ? (int32_t)x % (int32_t)y : (int32_t)x / (int32_t)y);
  else
    *result = (uint64_t)(remainder ? x % y : x / y);
  return true;
}

static uint64_t greatest_divisor(uint64_t a, uint64_t b) {
  while (b) {
    uint64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

static uint64_t apply_to_floats(int operation, int type, uint64_t a, uint64_t b, uint64_t c) {
  const double x = bits_to_float(type, a), y = bits_to_float(type, b);
  const bool wide = type == TYPE_F64;
  double result;
  switch (operation) {
    case OP_sitofp: return integer_to_float(type, absolute(a), (int64_t)a < 0);
    case OP_uitofp: return integer_to_float(type, a, false);
    case OP_fpext: return float_to_bits(TYPE_F64, x);
    case OP_feq: return x == y;
    case OP_flt: return x < y;
    case OP_fle: return x <= y;
    case OP_fptrunc: result = bits_to_float(TYPE_F64, a); break;
    case OP_fadd: result = x + y; break;
    case OP_fsub: result = x - y; break;
    case OP_fmul: result = x * y; break;
    case OP_fdiv: result = x / y; break;
#define CALL_1(name) \
  case OP_##name: result = wide ? name(x) : name##f((float)x); break;
#define CALL_2(name) \
  case OP_##name: result = wide ? name(x, y) : name##f((float)x, (float)y); break;
      C_LIBRARY_1(CALL_1)
      C_LIBRARY_2(CALL_2)
    default: {
      const double z = bits_to_float(type, c);
      result = wide ? fma(x, y, z) : fmaf((float)x, (float)y, (float)z);
    }
  }
  return float_to_bits(type, result);
}

Verdict run_program(const Candidate *candidate, const Program *program, uint64_t *registers,
                    Queue *queue, bool use_driver) {
  uint64_t *constants = registers + candidate->head.variables;
  const int64_t rest = program->count.registers - candidate->head.variables;
  memcpy(constants, program->constants, (size_t)program->count.constants * 8);
  if (rest > program->count.constants)
    memset(constants + program->count.constants, 0, (size_t)(rest - program->count.constants) * 8);
  return run_steps(candidate, program, registers, queue, use_driver);
}

__attribute__((noinline)) Verdict run_steps(const Candidate *candidate, const Program *program, uint64_t *registers,
                  Queue *queue, bool use_driver) {
  int64_t steps = 0;
  for (const Instruction *next = program->code;;) {
    const Instruction *const now = next++;
    const uint16_t *const operands = now->operands;
    const int bits = now->type;
    uint64_t result;
    int64_t exact;
    Verdict verdict;
#define A registers[operands[1]]
#define B registers[operands[2]]
#define C registers[operands[3]]
    switch (now->operation) {
      case OP_move: result = A; break;
      case OP_select: result = A ? B : C; break;
      case OP_add: result = A + B; break;
      case OP_sub: result = A - B; break;
      case OP_mul: result = A * B; break;
      case OP_and: result = A & B; break;
      case OP_or: result = A | B; break;
      case OP_xor: result = A ^ B; break;
      case OP_shl: result = A << shift_count(B, (unsigned)bits); break;
      case OP_lshr: result = A >> shift_count(B, (unsigned)bits); break;
      case OP_ashr: result = (uint64_t)(extend(A, bits) >> shift_count(B, (unsigned)bits)); break;
      case OP_eq: result = A == B; break;
      case OP_ne: result = A != B; break;
      case OP_ult: result = A < B; break;
      case OP_ule: result = A <= B; break;
      case OP_slt: result = extend(A, bits) < extend(B, bits); break;
      case OP_sle: result = extend(A, bits) <= extend(B, bits); break;
      case OP_ctlz: result = (uint64_t)(bits - (A ? 64 - __builtin_clzll(A) : 0)); break;
      case OP_cttz: result = (uint64_t)(A ? __builtin_ctzll(A) : bits); break;
      case OP_ctpop: result = (uint64_t)__builtin_popcountll(A); break;
      case OP_sext: registers[operands[0]] = (uint64_t)extend(A, bits); continue;
      case OP_udiv:
      case OP_urem:
        if (!B) return REFUSED;
        result = now->operation == OP_udiv ? A / B : A % B;
        break;
      case OP_sdiv:
      case OP_srem:
        if (!divide(A, B, bits, now->operation == OP_srem, &result)) return REFUSED;
        break;
#define EXACT(name)                                                                  \
  case OP_##name##_exact:                                                            \
    if (__builtin_##name##_overflow((int64_t)A, (int64_t)B, &exact)) return REFUSED; \
    result = (uint64_t)exact;                                                        \
    break;
        EXACT(add)
        EXACT(sub)
        EXACT(mul)
      case OP_gcd:
        if ((result = greatest_divisor(absolute(A), absolute(B))) > INT64_MAX) return REFUSED;
        break;
      case OP_fptosi:
      case OP_fptoui:
        result = float_to_integer(bits_to_float(TYPE_F64, A), bits, now->operation == OP_fptosi);
        break;

      case OP_jump:
      case OP_branch: {
        int operand = now->operation == OP_jump ? 0 : registers[operands[0]] ? 1 : 2;
        const Instruction *target = program->code + operands[operand];
        if (target < next && (steps += next - target) > STEP_LIMIT) return REFUSED;
        next = target;
        continue;
      }
      case OP_require:
        if (!registers[operands[0]]) return REFUSED;
        continue;
      case OP_encode: {
        const MapSite *site = &program->maps[operands[0]];
        if (!use_driver)
          memset(registers + site->result, 0, 128);
        else if ((verdict = encode_tensor_map(site, registers, candidate->head.mends_tensor_maps)))
          return verdict;
        continue;
      }
      case OP_launch:
        if ((verdict = queue_add(queue, &program->sites[operands[0]], registers))) return verdict;
        continue;
      case OP_stop: return ACCEPTED;

      default: result = apply_to_floats(now->operation, bits, A, B, C);
    }
    registers[operands[0]] = result & now->mask;
  }
}
