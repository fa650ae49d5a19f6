// Compiles a stretch of code for instructions that the processor may lack, so that one binary runs
// everywhere. The tests define SPECFAST_EMULATED, and bring intrinsics that are plain C++.
#pragma once

#if defined(__x86_64__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 finds thousands in its own header
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define PRAGMA(...) _Pragma(#__VA_ARGS__)

#if defined(SPECFAST_EMULATED)
#define BEGIN_TARGET(features)
#define END_TARGET
#elif defined(__clang__)
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

// This is for x86-64. Left to itself, GCC regroups a chain of vector additions and spills, or copies each
// sum.
#if defined(SPECFAST_EMULATED)
#define X86_HAS(feature) true
#define ADD_IN_PLACE(instruction, Vector, sum, term) sum = (I32)((Vector)sum + (Vector)(term))
#else
#define X86_HAS(feature) __builtin_cpu_supports(feature)
#define ADD_IN_PLACE(instruction, Vector, sum, term) \
  asm volatile(instruction " %1, %0, %0" : "+v"(sum) : "v"(term))
#endif
