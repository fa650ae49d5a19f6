// What the bindings and the kernels share: memory layouts and each op's arguments.
// specfast/backends/base.py says what the ops mean.
#pragma once

// Every standard header that a kernel uses comes in here, ahead of any target pragma, so that no
// shared inline function is compiled for an instruction set that the processor may lack.
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "pool.h"

namespace specfast {

constexpr int kTile = 16;   // output channels stored side by side
constexpr int kBlock = 64;  // input columns to a block of weights
constexpr int kGroup = 32;  // columns that share an int4 scale
constexpr int kPage = 16;   // tokens to a cache page, which makes a page of keys one tile
constexpr int kNodes = 64;  // nodes in a tree, the root included

constexpr int kMostRescored = 64;  // the largest top_k of the op rescore

constexpr int64_t kOffPath = -1;  // in ForwardBatch::chosen: the row was not accepted
constexpr int64_t kInvalid = -2;  // in ForwardBatch::chosen: the row's logits are not numbers

// Adding this leaves a small number's nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum class Format { float32, float16, bfloat16, int8, int4, table4, float8, mxfp4, nvfp4, grouped };
enum class Activation { none, silu, gelu, relu, sigmoid, softcap, clamped_swiglu };

// A block holds kTile channels by kBlock columns. Each vector lane owns one channel, so a sum runs
// over the columns in order whatever else is computed beside it.
struct Half {
  uint16_t bits;
};
struct Bf16x2 {
  uint32_t bits;  // two bfloat16: channel c in the low half, c + 8 in the high half
};
struct Float32Block {
  float values[kBlock][kTile];
};
struct Float16Block {
  Half values[kBlock][kTile];
};
struct Bfloat16Block {
  uint32_t pairs[kBlock / 2][kTile];  // an even column in the low half, and the next in the high half
};
struct Int8Block {  // rotated weight = scale * (code - kByteOffset); see hadamard.h
  uint8_t codes[kBlock / 4][kTile][4];
  Bf16x2 scales[kTile / 2];
};
struct Int4Block {                      // weight = scale * (code - zero / 16)
  uint8_t codes[kBlock / 8][kTile][4];  // four columns in the low nibbles, the next four above
  Bf16x2 scales[kBlock / kGroup][kTile / 2];
  uint8_t zeros[kBlock / kGroup][kTile];
};

// The following hold a checkpoint's own codes, and specfast/backends/cpu/blocks.py fills them.
struct Table4Block {  // weight = scale * table[code]
  uint32_t codes[kBlock / 8][kTile];
  float scales[kTile];

  // Where a column's code lies in its word, which is as in Int4Block.
  static constexpr int shift(int column) { return column % 4 * 8 + (column & 4); }
};
struct Float8Block {                  // weight = scale * the code read as E4M3
  uint16_t pairs[kBlock / 2][kTile];  // column k in the low byte, and k + kBlock / 2 in the high
  float scales[kTile];
};

constexpr int kMxGroup = 32, kNvGroup = 16;  // columns that share a scale in MXFP4 and in NVFP4
template <int Group>
struct Float4Block {                      // weight = scale * the code read as E2M1
  uint32_t words[kBlock / 8][kTile];      // as in Int4Block
  uint8_t scales[kBlock / Group][kTile];  // E8M0 in MXFP4, and E4M3 in NVFP4
};

// Each E2M1 code's level: twice its value, which is an integer, plus kFloat4Zero, which makes it unsigned.
constexpr int kFloat4Zero = 12;
constexpr uint8_t kFloat4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// A grouped block is its codes, and behind them the planes of its Grouping, each as [entries][kTile].
template <int Bits>
struct Codes {
  uint32_t words[kBlock * Bits / 32][kTile];  // as in Int4Block and Int8Block, but always unsigned
};
enum class Scheme { symmetric, zero_point, offset, nested };
struct Grouping {    // specfast/backends/formats.py says what this means
  int bits, groups;  // A block has one group or two.
  bool half;         // The scales are float16, else float32.
  Scheme scheme;

  constexpr int64_t code_bytes() const { return kTile * kBlock * bits / 8; }
  constexpr int64_t scale_bytes() const {
    return kTile * (half ? 2 : 4) * (scheme == Scheme::nested ? 1 : groups);
  }
  constexpr int64_t bytes() const {
    int64_t small = kTile * groups * (scheme == Scheme::nested ? 2 : scheme == Scheme::zero_point);
    return code_bytes() + scale_bytes() * (scheme >= Scheme::offset ? 2 : 1) + small;
  }
};

// Whether add_bytes needs each pair of products to fit 16 bits. A set that does not has its own constant.
constexpr bool kNarrowPairs = true;

// The int8 matmul's inner loop is unrolled this many times, unless an instruction set has its own number.
constexpr int kInt8Unroll = 2;

// Calls body with a null pointer to the type that a weight's blocks start with.
#define SPECFAST_WITH_BLOCK(weight, body)                                                \
  switch ((weight).format) {                                                             \
    case Format::float32: body((Float32Block*)nullptr); break;                           \
    case Format::float16: body((Float16Block*)nullptr); break;                           \
    case Format::bfloat16: body((Bfloat16Block*)nullptr); break;                         \
    case Format::int8: body((Int8Block*)nullptr); break;                                 \
    case Format::int4: body((Int4Block*)nullptr); break;                                 \
    case Format::table4: body((Table4Block*)nullptr); break;                             \
    case Format::float8: body((Float8Block*)nullptr); break;                             \
    case Format::mxfp4: body((Float4Block<kMxGroup>*)nullptr); break;                    \
    case Format::nvfp4: body((Float4Block<kNvGroup>*)nullptr); break;                    \
    case Format::grouped:                                                                \
      (weight).grouping.bits == 4 ? body((Codes<4>*)nullptr) : body((Codes<8>*)nullptr); \
      break;                                                                             \
  }

template <class T>
struct Matrix {
  T* data;
  int64_t rows, cols;
  T* operator[](int64_t row) const { return data + row * cols; }
};

struct Weight {
  Format format;
  void* blocks;       // [tiles][parts][blocks of columns]
  const float* bias;  // [tiles][parts][kTile], or null
  int64_t channels, columns;
  int parts;           // 2 for a gated weight: the gate, then what it multiplies
  const float* table;  // [16] for table4, else null
  Grouping grouping = {};
  const int32_t* order = nullptr;  // [columns]: the input that each multiplies, or -1 for none
  const float* factors = nullptr;  // for nvfp4, laid out as the bias: they multiply the sums

  int64_t block_bytes() const {
    int64_t bytes = 0;
    auto body = [&](auto* block) { bytes = sizeof *block; };
    SPECFAST_WITH_BLOCK(*this, body)
    return format == Format::grouped ? grouping.bytes() : bytes;
  }
  template <class Block>
  Block* block(int64_t index) const {
    return reinterpret_cast<Block*>(static_cast<char*>(blocks) + index * block_bytes());
  }
};

struct Norm {
  const float* gain;  // null for no norm
  const float* bias;  // null for an RMS norm
  float eps;
};

struct Row {
  int64_t token, req_index, position, base, node;
  uint64_t ancestors;
  int64_t noise_position;
};

struct ForwardBatch {
  const int64_t* count;
  const int64_t* outputs;
  const Row* rows;
  Matrix<int64_t> drafts;  // [requests][kNodes]
  int64_t* chosen;
  int64_t max_rows, max_outputs;
};

struct KVCache {
  void* keys;                                     // [layers][heads][pages][width][kPage]
  void* values;                                   // [layers][heads][pages][kPage][width]
  bool half;                                      // float16, else float32
  int64_t layers, heads, pages, head_dim, width;  // width is head_dim rounded up to whole tiles
  Matrix<const int32_t> block_tables;             // [requests][pages of one sequence]

  // Returns where the page that holds a request's entry `index` starts, in keys and in values.
  int64_t page(int64_t layer, int64_t head, int64_t req_index, int64_t index) const {
    return ((layer * heads + head) * pages + block_tables[req_index][index / kPage]) * width * kPage;
  }
};

struct HiddenCache {
  Matrix<float> states;  // [pages * kPage][width]
  Matrix<const int32_t> block_tables;

  float* entry(const Row& row, int64_t index) const {
    return states[int64_t(block_tables[row.req_index][index / kPage]) * kPage + index % kPage];
  }
};

// Says which row of a drafter's logits each node takes.
struct Depths {
  const int64_t* starts;  // [requests], or null if each takes its own
  ForwardBatch batch;

  int64_t source(int64_t r) const {
    const Row& row = batch.rows[r];
    return starts ? starts[row.req_index] + row.position - row.base : r;
  }
};

struct SamplingParams {
  float temperature, top_k, top_p, min_p, repetition, presence, frequency, rejection;
};

struct Sampler {
  const SamplingParams* settings;
  const int64_t* seeds;
  Matrix<const float> bias;
  Matrix<int32_t> seen;     // twice the count in the output, plus one if in the prompt
  float* const* proposals;  // [requests][kNodes * vocabulary], or null without the rejection rule

  float* proposal(const Row& row) const { return proposals[row.req_index] + row.node * bias.cols; }
};

struct Pack {
  const void* source;  // [channels][weight.columns]
  Format source_format;
  const float* importance;  // [weight.columns]
  int64_t channels, first_tile;
  int part;
  Weight weight;
};
struct Embed {
  Weight weight;
  ForwardBatch batch;
  Matrix<float> out;
  bool by_position;
};
struct AddNorm {
  Matrix<float> residual;
  Matrix<const float> deltas;  // any number, each with as many rows as the residual
  Norm norm;
  Matrix<float> out;
  const int64_t* count;
  const float* scale = nullptr;  // multiplies the sum
};
struct RowGroup {  // some rows, and the first of the channels that they are multiplied by
  int64_t first_row, rows, first_channel;
};
struct Linear {
  Matrix<const float> x;
  Weight weight;
  Matrix<float> out;  // It may be wider than the weight.
  const int64_t* count;
  Activation activation;
  bool may_round =
      false;  // x may be rounded: to 8 bits for grouped weights and FP4, and to bfloat16 as in isa/bf16.h.
  // For experts, the rows come in groups, each of which has out.cols channels of its own.
  const RowGroup* groups = nullptr;
  int64_t group_count = 1;
  const int64_t* sources = nullptr;  // [*count]: the row of x that each row reads, if not its own
};
enum class Scoring { all, chosen, sigmoid };
struct Experts {
  Matrix<const float> x, router;
  int64_t top_k;
  Scoring scoring;
  Weight up, down;
  Matrix<float> out;
  const int64_t* count;
  Activation activation;
  bool may_round;
  const float* gains = nullptr;  // [experts]: each multiplies its expert's share
};
struct NormColumns {
  Matrix<float> x;
  int64_t first, groups, width;
  Norm norm;  // its gain is [groups][width]
  const int64_t* count;
};
struct Multiply {
  Matrix<float> x;
  Matrix<const float> other;
  int64_t first;  // the column of `other` that multiplies the first of x
  const int64_t* count;
};
struct StateSlots {
  int64_t source, own, snapshot, snapshot_length;
};
struct Recur {
  Matrix<const float> x, taps, decay;
  Norm norm;
  int64_t key_heads, key_dim, value_dim;
  Matrix<float> states;  // [slots * value heads][numbers in a state]
  const StateSlots* slots;
  ForwardBatch batch;
  Matrix<float> out;
  bool commit;
};
struct RopeStore {
  Matrix<float> qkv;
  Matrix<const float> rope;   // empty for a layer without RoPE
  Matrix<const float> gains;  // of the norms: a row each for the queries, keys and values, as far as it goes
  float eps;
  KVCache cache;
  int64_t layer;
  ForwardBatch batch;
  const float* query_scales = nullptr;  // [positions]
  bool queries_only = false;
};
struct Attend {
  Matrix<const float> qkv;
  KVCache cache;
  int64_t layer;
  ForwardBatch batch;
  Matrix<float> out;
  int64_t window;
  float scale;                   // multiplies the scores before the softmax
  const float* sinks = nullptr;  // [query heads]: a score that has no value
};
struct Commit {
  KVCache cache;
  ForwardBatch batch;
};
struct MoveHidden {
  enum Mode { verified, drafted, load } mode;
  Matrix<float> x;
  HiddenCache cache;
  ForwardBatch batch;

  // Returns the entry that row r is stored in or loaded from, or -1 if it stays where it is.
  int64_t index(int64_t r) const {
    const Row& row = batch.rows[r];
    uint64_t above = row.ancestors & ((uint64_t(1) << row.node) - 1);
    if (mode == load) return row.base + (above ? kNodes - __builtin_clzll(above) : 0);
    if (mode == drafted) return r < *batch.outputs ? row.base + 1 + row.node : -1;
    return r < *batch.outputs && batch.chosen[r] == kOffPath ? -1 : row.position;
  }
};
struct AsRoots {
  ForwardBatch batch;
  int64_t *count, *outputs;  // These and the rows are the other batch's.
  Row* rows;
};
struct Convolve {
  Matrix<const float> x;
  Matrix<const float> fixed;    // [2 * taps][channels]
  Matrix<const float> dynamic;  // [rows][2 * taps * groups]
  int side;
  const int64_t* previous;
  Matrix<float> out;
  const int64_t* count;
};
struct GatherLogits {
  Matrix<const float> logits, bias;  // The bias may be empty.
  const int32_t* columns;            // [out.cols], or null
  Depths depths;
  Matrix<float> out;
};
struct Rescore {
  Matrix<const float> logits, gates, predecessor, successors;
  int64_t top_k;
  Depths depths;
  Matrix<float> out;
};
struct Propose {
  Matrix<const float> logits;
  ForwardBatch batch;
  Sampler sampler;
  Matrix<int64_t> tokens;
  Matrix<float> scores;
  const int32_t* target_ids = nullptr;  // [logits.cols]
};
struct Accept {
  Matrix<const float> logits;
  ForwardBatch batch;
  Sampler sampler;
  Matrix<const int32_t> masks = {};    // a bit for each token
  const int32_t* mask_rows = nullptr;  // [outputs]: a row of masks, or -1

  const int32_t* mask(int64_t r) const {
    return mask_rows && mask_rows[r] >= 0 ? masks[mask_rows[r]] : nullptr;
  }
};
struct Logprobs {
  Matrix<const float> logits;
  ForwardBatch batch;
  Matrix<int64_t> tokens;
  Matrix<float> values;
};

// One instruction set's build of every op.
struct Kernels {
  void (*pack)(Pool&, const Pack&);
  void (*embed)(Pool&, const Embed&);
  void (*add_norm)(Pool&, const AddNorm&);
  void (*norm_columns)(Pool&, const NormColumns&);
  void (*linear)(Pool&, const Linear&);
  void (*multiply)(Pool&, const Multiply&);
  void (*recur)(Pool&, const Recur&);
  void (*rope_store)(Pool&, const RopeStore&);
  void (*attend)(Pool&, const Attend&);
  void (*commit)(Pool&, const Commit&);
  void (*move_hidden)(Pool&, const MoveHidden&);
  void (*as_roots)(Pool&, const AsRoots&);
  void (*convolve)(Pool&, const Convolve&);
  void (*gather_logits)(Pool&, const GatherLogits&);
  void (*rescore)(Pool&, const Rescore&);
  void (*propose)(Pool&, const Propose&);
  void (*accept)(Pool&, const Accept&);
  void (*logprobs)(Pool&, const Logprobs&);
  uint32_t (*read)(Pool&, const void*, int64_t bytes, int64_t ahead);
};

const Kernels* portable_kernels();
const Kernels* avx2_kernels();  // these are null where the processor lacks the instructions
const Kernels* avxvnni_kernels();
const Kernels* avx512_kernels();
const Kernels* avx512vnni_kernels();
const Kernels* zen4_kernels();
const Kernels* neon_kernels();

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Lists the instruction sets that this processor has, the best first.
inline std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
  for (InstructionSet set : {InstructionSet{"zen4", zen4_kernels()},
                             {"avx512vnni", avx512vnni_kernels()},
                             {"avx512", avx512_kernels()},
                             {"avxvnni", avxvnni_kernels()},
                             {"avx2", avx2_kernels()},
                             {"neon", neon_kernels()},
                             {"portable", portable_kernels()}})
    if (set.kernels) sets.push_back(set);
  return sets;
}

}  // namespace specfast
