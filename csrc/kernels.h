// Every op, compiled once per instruction set inside that set's namespace.
#pragma once

#include "accept.h"
#include "attend.h"
#include "cache.h"
#include "drafting.h"
#include "embed.h"
#include "linear.h"
#include "logprobs.h"
#include "norm.h"
#include "pack.h"
#include "propose.h"
#include "read.h"
#include "recur.h"

constexpr Kernels kKernels = {pack,     embed,         add_norm, norm_columns, linear,      multiply_columns,
                              recur,    rope_store,    attend,   commit,       move_hidden, as_roots,
                              convolve, gather_logits, rescore,  propose,      accept,      logprobs,
                              read};
