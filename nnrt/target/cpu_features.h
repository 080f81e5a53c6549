/* Feature queries by name, for the features that instruction_sets.py and cpu_target.py refer to. */
#ifndef NNRT_CPU_FEATURES_H
#define NNRT_CPU_FEATURES_H

#include <string.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#define FEATURE(literal, condition) if (strcmp(name, literal) == 0) return (condition) != 0
#define X86_FEATURE(literal) FEATURE(literal, __builtin_cpu_supports(literal))

/* Linux reports an Arm feature as a bit of an auxiliary vector entry, and macOS as a sysctl. */
#if defined(__aarch64__) && defined(__linux__)
#define ARM_FEATURE(literal, entry, bit, sysctl_name) FEATURE(literal, getauxval(entry) >> bit & 1)
#elif defined(__aarch64__) && defined(__APPLE__)
static int read_sysctl_flag(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}
#define ARM_FEATURE(literal, entry, bit, sysctl_name) FEATURE(literal, read_sysctl_flag(sysctl_name))
#else
#define ARM_FEATURE(literal, entry, bit, sysctl_name) FEATURE(literal, 0)
#endif

/* Returns 1 or 0, or -1 if `name` is unknown. */
static int query_cpu_feature(const char *name) {
#if defined(__x86_64__)
    FEATURE("amd", __builtin_cpu_is("amd"));
    X86_FEATURE("avx2");
    X86_FEATURE("fma");
    X86_FEATURE("vpclmulqdq");
    X86_FEATURE("avx512f");
    X86_FEATURE("avx512bw");
    X86_FEATURE("avx512dq");
    X86_FEATURE("avx512vl");
    X86_FEATURE("avx512vnni");
    X86_FEATURE("avx512vp2intersect");
#elif defined(__aarch64__)
    ARM_FEATURE("asimddp", AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd");
    ARM_FEATURE("i8mm", AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM");
#endif
    return -1;
}

#endif
