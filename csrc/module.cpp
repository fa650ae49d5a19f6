// The Python module. Each op's function checks its arguments and returns an Op; a Program is a
// list of Ops that a Device runs in one call, without the GIL.
#include <pybind11/stl.h>
#include <unistd.h>

#include <functional>
#include <optional>

#include "arguments.h"

namespace specfast {
namespace {

struct Op {
  Arguments arguments;
  std::function<void(const Kernels&, Pool&)> run;
};

struct Program {
  std::vector<Op> ops;
};

class Device {
 public:
  Device(const std::string& isa, int threads) : threads_(std::max(threads, 1)) {
    for (auto& [name, kernels] : instruction_sets())
      if (name == isa) kernels_ = kernels;
    require(kernels_, "this processor lacks that instruction set");
  }
  ~Device() { forget_parents_threads(); }

  void run(const Program& program) {
    without_gil([&](Pool& pool) {
      for (const Op& op : program.ops) op.run(*kernels_, pool);
    });
  }

  uint32_t read(py::handle tensor, int64_t ahead) {
    Arguments in;
    auto bytes = in.matrix<uint8_t>(tensor, 1);
    uint32_t result = 0;
    without_gil([&](Pool& pool) { result = kernels_->read(pool, bytes.data, bytes.cols, ahead); });
    return result;
  }

 private:
  struct Workers {
    explicit Workers(int threads) : pool(threads) {}
    Pool pool;
    std::mutex mutex;
    const pid_t process = getpid();
  };

  // A forked child does not have its parent's threads, so it can neither wake nor join them.
  void forget_parents_threads() {
    if (workers_ && workers_->process != getpid()) (void)workers_.release();
  }

  // No guard object: when Python exits, it ends a daemon thread inside the call that takes the GIL
  // back, and within a destructor that would abort the process.
  void without_gil(const std::function<void(Pool&)>& body) {
    forget_parents_threads();
    if (!workers_) workers_ = std::make_unique<Workers>(threads_);
    std::exception_ptr error;
    PyThreadState* state = PyEval_SaveThread();
    try {
      std::lock_guard<std::mutex> lock(workers_->mutex);
      body(workers_->pool);
    } catch (...) {
      error = std::current_exception();
    }
    PyEval_RestoreThread(state);
    if (error) std::rethrow_exception(error);
  }

  const int threads_;
  const Kernels* kernels_ = nullptr;
  std::unique_ptr<Workers> workers_;
};

using Object = py::handle;

Op pack(Object source, Object format, Object importance, Object weight, int part, int64_t first_channel) {
  Arguments in;
  Weight w = in.weight(weight);
  Format source_format = layout_of(format).format;
  require(source_format < Format::int8, "a source must hold floats");
  require(w.format < Format::table4, "floats cannot be packed into this format");
  auto bytes = in.matrix<uint8_t>(source, -1, w.columns * (source_format == Format::float32 ? 4 : 2));
  require(first_channel >= 0 && first_channel % kTile == 0 && first_channel + bytes.rows <= w.channels &&
              part >= 0 && part < w.parts,
          "rows lie outside the weight");
  Pack op = {bytes.data, source_format,         in.matrix<float>(importance, 1, w.columns).data,
             bytes.rows, first_channel / kTile, part,
             w};
  return {in, [op](const Kernels& kernels, Pool& pool) { kernels.pack(pool, op); }};
}

Op embed(Object weight, Object batch, Object out, bool by_position) {
  Arguments in;
  Weight w = in.weight(weight);
  require(w.parts == 1 && weight.attr("order").is_none(), "an embedding cannot be gated or reordered");
  ForwardBatch s = in.batch(batch);
  Embed op = {w, s, in.matrix<float>(out, s.max_rows, w.columns), by_position};
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.batch);
            kernels.embed(pool, op);
          }};
}

Op add_norm(Object residual, Object delta, Object norm, Object out, Object count, Object scale) {
  Arguments in;
  auto r = in.matrix<float>(residual);
  AddNorm op = {r,
                in.optional<const float>(delta, -1, r.cols),
                in.norm(norm, 1, r.cols),
                in.matrix<float>(out, r.rows, r.cols),
                in.scalar(count),
                in.optional<const float>(scale, 1, 1).data};
  require(op.deltas.rows % r.rows == 0, "a delta has the wrong shape");
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.count, op.out.rows);
            kernels.add_norm(pool, op);
          }};
}

Op norm_columns(Object x, int64_t first, Object norm, Object count) {
  Arguments in;
  auto gains = in.matrix<const float>(norm.attr("gain"));
  NormColumns op = {in.matrix<float>(x), first, gains.rows, gains.cols, in.norm(norm, gains.rows, gains.cols),
                    in.scalar(count)};
  require(first >= 0 && first <= op.x.cols - op.groups * op.width, "the norm reaches beyond the columns");
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.count, op.x.rows);
            kernels.norm_columns(pool, op);
          }};
}

Op linear(Object x, Object weight, Object out, int64_t first, Object count, const std::string& activation,
          bool may_round) {
  Arguments in;
  Weight w = in.weight(weight);
  Linear op = {in.matrix<const float>(x),    w,        in.matrix<float>(out), in.scalar(count),
               activation_of(w, activation), may_round};
  op.weight.order = in.indices(weight.attr("order"), w.columns, -1, op.x.cols);
  int64_t end = first + w.channels;
  require((op.weight.order || op.x.cols == w.columns) && first >= 0 &&
              (weight.attr("rest").is_none() ? end == op.out.cols : end < op.out.cols),
          "a tensor has the wrong shape");
  op.out.data += first;
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.count, std::min(op.x.rows, op.out.rows));
            kernels.linear(pool, op);
          }};
}

Op experts(Object x, Object router, int64_t top_k, const std::string& scoring, Object up, Object down,
           Object out, Object count, const std::string& activation, Object gains, bool may_round) {
  Arguments in;
  auto rows = in.matrix<const float>(x);
  Weight gate_and_up = in.weight(up);
  Experts op = {rows,
                in.matrix<const float>(router, rows.rows),
                top_k,
                named<Scoring>(scoring, {"all", "chosen", "sigmoid"}),
                gate_and_up,
                in.weight(down),
                in.matrix<float>(out, rows.rows, rows.cols),
                in.scalar(count),
                activation_of(gate_and_up, activation),
                may_round};
  op.gains = in.optional<const float>(gains, 1, op.router.cols).data;
  require(top_k > 0 && top_k <= op.router.cols && op.up.columns == rows.cols &&
              op.up.channels == op.router.cols * op.down.columns &&
              op.down.channels == op.router.cols * rows.cols,
          "the experts do not fit their router");
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.count, op.x.rows);
            run_experts(kernels, pool, op);
          }};
}

Op multiply(Object x, Object other, int64_t first, Object count) {
  Arguments in;
  Multiply op = {in.matrix<float>(x), in.matrix<const float>(other), first, in.scalar(count)};
  require(first >= 0 && first <= op.other.cols - op.x.cols, "the product reaches beyond the columns");
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.count, std::min(op.x.rows, op.other.rows));
            kernels.multiply(pool, op);
          }};
}

Op recur(Object x, Object rule, Object cache, int64_t layer, Object batch, Object out, bool commit) {
  Arguments in;
  ForwardBatch s = in.batch(batch);
  auto decay = in.matrix<const float>(rule.attr("decay"), 2);
  auto outputs = in.matrix<float>(out);
  int64_t heads = decay.cols, values = outputs.cols / heads;
  int64_t key_heads = rule.attr("key_heads").cast<int64_t>(), keys = rule.attr("key_dim").cast<int64_t>();
  require(key_heads > 0 && keys > 0 && heads % key_heads == 0 && values * heads == outputs.cols,
          "the heads do not fit each other");
  auto taps = in.matrix<const float>(rule.attr("taps"), -1, 2 * key_heads * keys + heads * values);
  Recur op = {in.matrix<const float>(x, -1, taps.cols + heads * (values + 2)),
              taps,
              decay,
              in.norm(rule.attr("norm"), 1, values),
              key_heads,
              keys,
              values,
              in.matrix<float>(cache.attr("states")[py::int_(layer)], -1,
                               keys * values + taps.rows * (2 * keys + values)),
              in.records<StateSlots, int64_t>(cache.attr("slots"), s.drafts.rows),
              s,
              outputs,
              commit};
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op);
            kernels.recur(pool, op);
          }};
}

// Requires a row of qkv to hold queries for all the cache's heads, or none, and then the keys and values.
void check_heads(int64_t qkv_width, bool queries_only, const KVCache& cache, int64_t layer) {
  int64_t keys = cache.heads * cache.head_dim;
  require(layer >= 0 && layer < cache.layers, "the cache lacks that layer");
  require(qkv_width % keys == 0 && (queries_only || qkv_width >= 2 * keys),
          "qkv does not fit the cache's heads");
}

Op rope_store(Object qkv, Object rope, Object cache, int64_t layer, Object batch, Object norm,
              Object query_scales, bool queries_only) {
  Arguments in;
  ForwardBatch s = in.batch(batch);
  KVCache c = in.cache(cache);
  auto scales = in.optional<const float>(query_scales, 1);
  RopeStore op = {
      in.matrix<float>(qkv, s.max_rows),
      in.optional<const float>(rope, -1, c.head_dim),
      norm.is_none() ? Matrix<const float>{} : in.matrix<const float>(norm.attr("gain"), -1, c.head_dim),
      in.norm(norm, -1, c.head_dim).eps,
      c,
      layer,
      s,
      scales.data,
      queries_only};
  check_heads(op.qkv.cols, queries_only, c, layer);
  require(op.gains.rows <= 3 && (op.gains.rows != 1 || queries_only), "the norm's gains do not fit qkv");
  return {in, [op, scales](const Kernels& kernels, Pool& pool) {
            check(op.batch, op.cache);
            for (const Row* row = op.batch.rows; row < op.batch.rows + *op.batch.count; row++) {
              require(!op.rope.data || row->position < op.rope.rows, "a position lies beyond the RoPE table");
              require(!scales.data || row->position < scales.cols,
                      "a position lies beyond the queries' scales");
            }
            kernels.rope_store(pool, op);
          }};
}

Op attend(Object qkv, Object cache, int64_t layer, Object batch, Object out, std::optional<int64_t> window,
          std::optional<float> scale, Object sinks) {
  require(window.value_or(1) > 0, "a window must hold at least one position");
  Arguments in;
  ForwardBatch s = in.batch(batch);
  KVCache c = in.cache(cache);
  auto x = in.matrix<const float>(qkv, s.max_rows);
  auto result = in.matrix<float>(out, s.max_rows);
  const bool queries_only = x.cols == result.cols;
  check_heads(x.cols, queries_only, c, layer);
  require(queries_only || x.cols == result.cols + 2 * c.heads * c.head_dim, "a tensor has the wrong shape");
  Attend op = {x,
               c,
               layer,
               s,
               result,
               window.value_or(std::numeric_limits<int64_t>::max()),
               scale.value_or(1 / std::sqrt(float(c.head_dim))),
               in.optional<const float>(sinks, 1, result.cols / c.head_dim).data};
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.batch, op.cache);
            kernels.attend(pool, op);
          }};
}

Op commit(Object cache, Object batch) {
  Arguments in;
  Commit op = {in.cache(cache), in.batch(batch)};
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.batch, op.cache);
            kernels.commit(pool, op);
          }};
}

Op move_hidden(MoveHidden::Mode mode, Object x, Object cache, Object batch) {
  Arguments in;
  auto rows = in.matrix<float>(x);
  HiddenCache c = {in.matrix<float>(cache.attr("states"), -1, rows.cols),
                   in.matrix<const int32_t>(cache.attr("block_tables"))};
  MoveHidden op = {mode, rows, c, in.batch(batch)};
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op);
            kernels.move_hidden(pool, op);
          }};
}

Op store_hidden(Object x, Object cache, Object batch, bool drafted) {
  return move_hidden(drafted ? MoveHidden::drafted : MoveHidden::verified, x, cache, batch);
}

Op load_hidden(Object cache, Object batch, Object out) {
  return move_hidden(MoveHidden::load, out, cache, batch);
}

Op as_roots(Object batch, Object out) {
  Arguments in;
  auto counter = [&](const char* name) { return in.matrix<int64_t>(out.attr(name), 1, 1).data; };
  const ForwardBatch room = in.batch(out);
  AsRoots op = {in.batch(batch), counter("count"), counter("outputs"),
                in.records<Row, int64_t>(out.attr("rows"), -1)};
  return {in, [op, room](const Kernels& kernels, Pool& pool) {
            check(op.batch);
            check(op.batch.count, room.max_rows);
            kernels.as_roots(pool, op);
          }};
}

Op convolve(Object x, Object fixed, Object dynamic, bool side, Object previous, Object out, Object count) {
  Arguments in;
  auto rows = in.matrix<const float>(x);
  Convolve op = {rows,
                 in.matrix<const float>(fixed, -1, rows.cols),
                 in.matrix<const float>(dynamic, rows.rows),
                 side,
                 in.matrix<const int64_t>(previous, 1, rows.rows).data,
                 in.matrix<float>(out, rows.rows, rows.cols),
                 in.scalar(count)};
  require(op.fixed.rows % 2 == 0 && op.dynamic.cols % op.fixed.rows == 0 &&
              rows.cols % (op.dynamic.cols / op.fixed.rows) == 0 && op.out.data != rows.data,
          "a convolution's tensors do not fit each other");
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.count, op.out.rows);
            for (int64_t r = 0; r < *op.count; r++)
              require(op.previous[r] < *op.count, "a row follows a dead one");
            kernels.convolve(pool, op);
          }};
}

Depths depths_of(Arguments& in, Object starts, Object batch) {
  ForwardBatch s = in.batch(batch);
  return {in.optional<const int64_t>(starts, 1, s.drafts.rows).data, s};
}

Op gather_logits(Object logits, Object starts, Object bias, Object columns, Object batch, Object out) {
  Arguments in;
  auto source = in.matrix<const float>(logits);
  auto result = in.matrix<float>(out, -1, columns.is_none() ? source.cols : -1);
  GatherLogits op = {source, in.optional<const float>(bias, result.rows, source.cols),
                     in.indices(columns, result.cols, -1, source.cols), depths_of(in, starts, batch), result};
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.depths, op.logits.rows, op.out.rows);
            kernels.gather_logits(pool, op);
          }};
}

Op rescore(Object logits, Object gates, Object starts, Object predecessor, Object successors, int64_t top_k,
           Object batch, Object out) {
  require(top_k > 0 && top_k <= kMostRescored, "too many tokens are to be rescored");
  Arguments in;
  auto codes = in.matrix<const float>(successors);
  auto source = in.matrix<const float>(logits, -1, codes.rows);
  auto result = in.matrix<float>(out, -1, codes.rows);
  Rescore op = {source,
                in.matrix<const float>(gates, source.rows, codes.cols),
                in.matrix<const float>(predecessor, result.rows, codes.cols),
                codes,
                top_k,
                depths_of(in, starts, batch),
                result};
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.depths, op.logits.rows, op.out.rows);
            kernels.rescore(pool, op);
          }};
}

Op propose(Object logits, Object batch, Object sampler, Object tokens, Object scores, Object target_ids) {
  Arguments in;
  ForwardBatch s = in.batch(batch);
  auto ids = in.matrix<int64_t>(tokens, s.max_outputs);
  Propose op = {in.matrix<const float>(logits, s.max_outputs), s, in.sampler(sampler, s), ids,
                in.matrix<float>(scores, ids.rows, ids.cols)};
  op.target_ids = in.indices(target_ids, op.logits.cols, 0, op.sampler.bias.cols);
  require(op.target_ids || op.logits.cols <= op.sampler.bias.cols,
          "a drafter's logits are wider than the vocabulary");
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.batch, op.sampler);
            for (int64_t r = 0; op.target_ids && r < *op.batch.outputs; r++)
              require(!op.sampler.settings[op.batch.rows[r].req_index].rejection,
                      "the rejection rule needs the target's vocabulary");
            kernels.propose(pool, op);
          }};
}

Op grow_trees(Object trees, Object batch, Object sampler, bool last) {
  Arguments in;
  ForwardBatch plain = in.batch(trees.attr("plain"));
  int64_t slots = plain.drafts.rows;
  Grow op = {in.records<Tree, int32_t>(trees.attr("state"), slots),
             in.records<Shape, int32_t>(trees.attr("shapes"), slots),
             in.matrix<const int32_t>(trees.attr("guesses"), 1),
             in.records<CostTable, float>(trees.attr("costs"), 1),
             in.matrix<const int64_t>(trees.attr("tokens"), plain.max_outputs, kBranches),
             in.matrix<const float>(trees.attr("scores"), plain.max_outputs, kBranches),
             in.sampler(sampler, plain).settings,
             plain,
             in.matrix<int64_t>(batch.attr("table"), 1, 2 + plain.max_rows * sizeof(Row) / 8).data,
             in.matrix<int64_t>(batch.attr("drafts"), slots, kNodes),
             last};
  return {in, [op](const Kernels&, Pool&) {
            check(op);
            grow(op);
          }};
}

Op accept(Object logits, Object batch, Object sampler) {
  Arguments in;
  ForwardBatch s = in.batch(batch);
  Sampler state = in.sampler(sampler, s);
  Accept op = {in.matrix<const float>(logits, s.max_outputs, state.bias.cols), s, state};
  op.masks = in.matrix<const int32_t>(sampler.attr("masks"), -1, ceil_div(state.bias.cols, 32));
  auto rows = in.matrix<const int32_t>(sampler.attr("mask_rows"), 1);
  require(rows.cols >= s.max_outputs, "the sampler has too few rows");
  op.mask_rows = rows.data;
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.batch, op.sampler);
            for (int64_t r = 0; r < *op.batch.outputs; r++)
              require(op.mask_rows[r] < op.masks.rows, "a mask does not exist");
            kernels.accept(pool, op);
          }};
}

Op logprobs(Object logits, Object batch, Object tokens, Object values) {
  Arguments in;
  ForwardBatch s = in.batch(batch);
  auto ids = in.matrix<int64_t>(tokens, s.max_outputs);
  Logprobs op = {in.matrix<const float>(logits, s.max_outputs), s, ids,
                 in.matrix<float>(values, ids.rows, ids.cols + 1)};
  return {in, [op](const Kernels& kernels, Pool& pool) {
            check(op.batch);
            kernels.logprobs(pool, op);
          }};
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  m.attr("TILE") = kTile;
  m.attr("BLOCK") = kBlock;
  m.def("block_bytes", [](Object format) { return layout_of(format).block_bytes(); });
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (auto& set : instruction_sets()) names.push_back(set.name);
    return names;
  });

  py::class_<Op>(m, "Op");
  py::class_<Program>(m, "Program").def(py::init<std::vector<Op>>());
  py::class_<Device>(m, "Device")
      .def(py::init<std::string, int>())
      .def("run", &Device::run)
      .def("read", &Device::read);

  m.def("pack", pack);
  m.def("embed", embed);
  m.def("add_norm", add_norm);
  m.def("linear", linear);
  m.def("experts", experts);
  m.def("norm_columns", norm_columns);
  m.def("multiply", multiply);
  m.def("recur", recur);
  m.def("rope_store", rope_store);
  m.def("attend", attend);
  m.def("commit", commit);
  m.def("store_hidden", store_hidden);
  m.def("load_hidden", load_hidden);
  m.def("as_roots", as_roots);
  m.def("convolve", convolve);
  m.def("gather_logits", gather_logits);
  m.def("rescore", rescore);
  m.def("propose", propose);
  m.def("grow", grow_trees);
  m.def("accept", accept);
  m.def("logprobs", logprobs);
}

}  // namespace specfast
