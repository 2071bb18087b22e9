/* For a manylinux wheel: binds the functions that glibc has renewed to their first versions. */
#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

#define KEEP_OLD(name) \
  __asm__(".symver " #name "," #name "@" FIRST_VERSION "\n.symver " #name "f," #name "f@" FIRST_VERSION)

KEEP_OLD(exp);
KEEP_OLD(exp2);
KEEP_OLD(fmod);
KEEP_OLD(log);
KEEP_OLD(log2);
KEEP_OLD(log10);
KEEP_OLD(pow);
KEEP_OLD(sqrt);
KEEP_OLD(atan2);
