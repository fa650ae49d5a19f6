// Reads an op's arguments from Python objects, and checks them so that a kernel never has to.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "experts.h"
#include "grow.h"

namespace specfast {
namespace py = pybind11;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("specfast kernels: ") + what);
}

// The value of an enum, given the names of all its values in their order.
template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), ("there is no kernel for " + name).c_str());
  return Enum(found - names.begin());
}

inline Activation activation_of(const Weight& weight, const std::string& name) {
  require(name != "clamped_swiglu" || weight.parts == 2, "clamped_swiglu needs a gated weight");
  return named<Activation>(name, {"none", "silu", "gelu", "relu", "sigmoid", "softcap", "clamped_swiglu"});
}

// A weight without blocks, in the layout that holds a WeightFormat of specfast/backends/formats.py.
inline Weight layout_of(py::handle format) {
  const std::string dtype = py::str(format.attr("dtype"));
  const std::string scheme = format.attr("scheme").cast<std::string>();
  const int bits = format.attr("bits").cast<int>();
  const int size = format.attr("group_size").cast<int>();
  if (size == 0) return {named<Format>(dtype, {"torch.float32", "torch.float16", "torch.bfloat16"})};
  if (!format.attr("imported").cast<bool>()) return {bits == 8 ? Format::int8 : Format::int4};
  if (size == kBlock && dtype == "torch.float32") {
    if (scheme == "table") return {Format::table4};
    if (scheme == "float8") return {Format::float8};
  }
  if (scheme == "float4") {
    if (size == kMxGroup && dtype == "torch.uint8") return {Format::mxfp4};
    if (size == kNvGroup && dtype == "torch.float8_e4m3fn") return {Format::nvfp4};
  }
  const bool half = dtype == "torch.float16";
  require(
      (bits == 4 || bits == 8) && (size == kGroup || size == kBlock) && (half || dtype == "torch.float32"),
      "there is no kernel for this format");
  Weight weight = {Format::grouped};
  weight.grouping = {bits, kBlock / size, half,
                     named<Scheme>(scheme, {"symmetric", "zero_point", "offset", "nested"})};
  return weight;
}

// Tensors come in through their numpy() method, so nothing here links against PyTorch.
// An Arguments keeps every tensor that it has read alive.
class Arguments {
 public:
  // A tensor as [all dimensions but the last][the last]. A size of -1 accepts any.
  template <class T>
  Matrix<T> matrix(py::handle tensor, int64_t rows = -1, int64_t cols = -1) {
    py::array array = hold(tensor);
    require(array.dtype().equal(py::dtype::of<std::remove_const_t<T>>()), "a tensor has the wrong dtype");
    int64_t last = array.shape(array.ndim() - 1), others = array.size() / last;
    require((rows < 0 || rows == others) && (cols < 0 || cols == last), "a tensor has the wrong shape");
    return {static_cast<T*>(const_cast<void*>(array.data())), others, last};
  }

  // The same for a tensor that may be None, which gives an empty matrix.
  template <class T>
  Matrix<T> optional(py::handle tensor, int64_t rows = -1, int64_t cols = -1) {
    return tensor.is_none() ? Matrix<T>{} : matrix<T>(tensor, rows, cols);
  }

  // A constant table of `count` indices from `least` to below `end`, or null for None.
  const int32_t* indices(py::handle tensor, int64_t count, int64_t least, int64_t end) {
    auto table = optional<const int32_t>(tensor, 1, count);
    for (int64_t i = 0; i < table.cols; i++)
      require(table.data[i] >= least && table.data[i] < end, "a table names a token that does not exist");
    return table.data;
  }

  // A tensor of Words as an array of structs.
  template <class Struct, class Word>
  Struct* records(py::handle tensor, int64_t count) {
    return reinterpret_cast<Struct*>(matrix<Word>(tensor, count, sizeof(Struct) / sizeof(Word)).data);
  }

  const int64_t* scalar(py::handle tensor) { return matrix<const int64_t>(tensor, 1, 1).data; }

  Weight weight(py::handle packed) {
    Weight w = layout_of(packed.attr("format"));
    w.channels = packed.attr("channels").cast<int64_t>();
    w.columns = packed.attr("columns").cast<int64_t>();
    w.parts = packed.attr("gated").cast<bool>() ? 2 : 1;
    require(w.channels > 0 && w.columns > 0, "a weight is empty");
    int64_t tiles = ceil_div(w.channels, kTile) * w.parts;
    w.blocks =
        matrix<uint8_t>(packed.attr("values"), 1, tiles * ceil_div(w.columns, kBlock) * w.block_bytes()).data;
    require(reinterpret_cast<uintptr_t>(w.blocks) % 64 == 0, "a weight is not aligned");
    if (!packed.attr("bias").is_none()) w.bias = matrix<float>(packed.attr("bias"), tiles, kTile).data;
    if (w.format == Format::table4) w.table = matrix<float>(packed.attr("table"), 1, 16).data;
    if (w.format == Format::nvfp4) w.factors = matrix<float>(packed.attr("factors"), tiles, kTile).data;
    return w;
  }

  Norm norm(py::handle norm, int64_t rows, int64_t cols) {
    if (norm.is_none()) return {};
    py::object bias = norm.attr("bias");
    return {matrix<float>(norm.attr("gain"), rows, cols).data,
            bias.is_none() ? nullptr : matrix<float>(bias, rows, cols).data, norm.attr("eps").cast<float>()};
  }

  ForwardBatch batch(py::handle batch) {
    auto rows = matrix<int64_t>(batch.attr("rows"), -1, sizeof(Row) / sizeof(int64_t));
    auto chosen = matrix<int64_t>(batch.attr("chosen"), 1);
    return {scalar(batch.attr("count")),
            scalar(batch.attr("outputs")),
            reinterpret_cast<Row*>(rows.data),
            matrix<int64_t>(batch.attr("drafts"), -1, kNodes),
            chosen.data,
            rows.rows,
            chosen.cols};
  }

  KVCache cache(py::handle cache) {
    py::array keys = hold(cache.attr("keys")), values = hold(cache.attr("values"));
    require(keys.ndim() == 4 && keys.shape(3) % (kPage * kTile) == 0, "a cache has the wrong shape");
    require(keys.dtype().equal(values.dtype()) && keys.size() == values.size(), "keys and values differ");
    require(keys.dtype().kind() == 'f' && keys.itemsize() <= 4, "a cache has the wrong dtype");
    KVCache c = {keys.mutable_data(),
                 values.mutable_data(),
                 keys.itemsize() == 2,
                 keys.shape(0),
                 keys.shape(1),
                 keys.shape(2),
                 cache.attr("head_dim").cast<int64_t>(),
                 keys.shape(3) / kPage,
                 matrix<const int32_t>(cache.attr("block_tables"))};
    require(c.head_dim > 0 && c.head_dim % 2 == 0 && c.head_dim <= c.width,
            "a cache has the wrong head size");
    return c;
  }

  Sampler sampler(py::handle sampler, const ForwardBatch& batch) {
    int64_t requests = batch.drafts.rows;
    auto bias = matrix<const float>(sampler.attr("bias"), requests);
    return {records<SamplingParams, float>(sampler.attr("settings"), requests),
            matrix<int64_t>(sampler.attr("seeds"), 1, requests).data, bias,
            matrix<int32_t>(sampler.attr("seen"), requests, bias.cols),
            reinterpret_cast<float**>(matrix<int64_t>(sampler.attr("proposal_addresses"), 1, requests).data)};
  }

 private:
  py::array hold(py::handle tensor) {
    py::array array = tensor.attr("numpy")();
    require(array.ndim() > 0 && array.size() > 0, "a tensor is empty");
    require(array.flags() & py::array::c_style, "a tensor is not contiguous");
    held_.push_back(array);
    return array;
  }

  std::vector<py::object> held_;
};

// What changes between replays is checked at each of them.

inline void check(const int64_t* count, int64_t capacity) {
  require(*count >= 0 && *count <= capacity, "the row count exceeds a buffer");
}

inline void check(const ForwardBatch& batch) {
  check(batch.count, batch.max_rows);
  check(batch.outputs, std::min(*batch.count, batch.max_outputs));
  for (const Row* row = batch.rows; row < batch.rows + *batch.count; row++) {
    require(row->req_index >= 0 && row->req_index < batch.drafts.rows, "a row's req_index does not exist");
    require(row->node >= 0 && row->node < kNodes && row->ancestors >> row->node & 1,
            "a row's node is not in its tree");
    require(row->base >= 0 && row->position >= 0, "a row's position is negative");
  }
}

inline void check(const ForwardBatch& batch, const Sampler& sampler) {
  check(batch);
  for (const Row* row = batch.rows; row < batch.rows + *batch.outputs; row++)
    require(!sampler.settings[row->req_index].rejection || sampler.proposals[row->req_index],
            "the rejection rule has no room for its proposals");
}

inline void check(const Depths& depths, int64_t sources, int64_t room) {
  check(depths.batch);
  check(depths.batch.outputs, room);
  for (int64_t r = 0; r < *depths.batch.outputs; r++)
    require(depths.source(r) >= 0 && depths.source(r) < sources, "a node has no logits");
}

inline void check(const MoveHidden& op) {
  check(op.batch);
  check(op.batch.count, op.x.rows);
  const Matrix<const int32_t>& tables = op.cache.block_tables;
  for (int64_t r = 0; r < *op.batch.count; r++) {
    int64_t req_index = op.batch.rows[r].req_index, page = op.index(r) / kPage;
    require(
        op.index(r) < 0 || (req_index < tables.rows && page < tables.cols && tables[req_index][page] >= 0 &&
                            tables[req_index][page] < op.cache.states.rows / kPage),
        "a row lacks a page");
  }
}

inline void check(const Recur& op) {
  check(op.batch);
  check(op.commit ? op.batch.outputs : op.batch.count,
        op.commit ? op.x.rows : std::min(op.x.rows, op.out.rows));
  for (int64_t r = 0; r < *op.batch.count; r++) {
    const Row& row = op.batch.rows[r];
    const StateSlots& own = op.slots[row.req_index];
    for (int64_t slot : {own.source, own.own, own.snapshot})
      require(slot >= 0 && slot < op.states.rows / op.decay.cols, "a state does not exist");
    require(!row.node || (r < *op.batch.outputs && r >= row.node && row.ancestors >> row.node == 1),
            "a node lacks its ancestors");
  }
}

inline void check(const Grow& op) {
  check(op.plain);
  check(op.plain.outputs, op.drafts.rows);
  auto within = [](int64_t start, int64_t length, int64_t room) {
    return start >= 0 && length >= 0 && start + length <= room;
  };
  int64_t rows = *op.plain.outputs;
  for (const Shape* s = op.shapes; s < op.shapes + *op.plain.outputs; s++) {
    require(within(s->nodes, 1, kNodes) && within(s->ranked - s->fresh, s->fresh, kNodes) &&
                within(s->passes, 1, kNodes) && s->match >= 0,
            "a tree is too large");
    require(within(s->first, s->fresh, op.tokens.rows) &&
                within(s->guess_start, s->guess_length, op.guesses.cols),
            "a tree's candidates lie outside their buffer");
    rows += s->nodes;
  }
  require(rows <= op.plain.max_outputs && rows + *op.plain.count - *op.plain.outputs <= op.plain.max_rows,
          "the trees do not fit the batch");
}

inline void check(const ForwardBatch& batch, const KVCache& cache) {
  check(batch);
  int64_t req_index = -1, checked = 0;
  for (const Row* row = batch.rows; row < batch.rows + *batch.count; row++) {
    int64_t room = cache.block_tables.cols * kPage, last_node = kNodes - 1 - __builtin_clzll(row->ancestors);
    require(row->req_index < cache.block_tables.rows && row->base < room - last_node,
            "a row lies beyond the block table");
    require(row->position <= row->base + last_node, "a row's position lies beyond its tree");
    if (row->req_index != req_index) req_index = row->req_index, checked = 0;
    for (; checked * kPage <= row->base + last_node; checked++)
      require(
          cache.block_tables[req_index][checked] >= 0 && cache.block_tables[req_index][checked] < cache.pages,
          "a row lacks a page");
  }
}

}  // namespace specfast
