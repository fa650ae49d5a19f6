// Every op on every instruction set, without Python, so that emulators and sanitizers can run it.
// A set must come close to the portable one, which tests/backends holds against PyTorch, and must
// give a row the same bits whatever rows and threads it runs with. Buffers have no spare room.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <string>

#include "../../csrc/experts.h"
#include "../../csrc/grow.h"

using namespace specfast;
using Floats = std::vector<float>;

// A build may leave sets out.
#define OPTIONAL(name) \
  __attribute__((weak)) const Kernels* specfast::name() { return nullptr; }
OPTIONAL(avx2_kernels)
OPTIONAL(avxvnni_kernels)
OPTIONAL(avx512_kernels)
OPTIONAL(avx512vnni_kernels)
OPTIONAL(zen4_kernels)
OPTIONAL(neon_kernels)

int failures = 0;

void expect(bool holds, const std::string& what) {
  if (!holds) failures++, std::fprintf(stderr, "FAILED: %s\n", what.c_str());
}

template <class T>
Matrix<T> view(std::vector<std::remove_const_t<T>>& data, int64_t cols) {
  return {data.data(), int64_t(data.size()) / cols, cols};
}

// The results of all ops, by name.
class Run {
 public:
  std::map<std::string, Floats> results;

  Run(InstructionSet set, int threads) : name_(set.name), kernels_(*set.kernels), pool_(threads) {
    for (int format = 0; format < int(Format::grouped); format++) weights(Format(format));
    for (Grouping grouping : {Grouping{4, 2, true, Scheme::nested},
                              {4, 2, true, Scheme::offset},
                              {4, 1, false, Scheme::zero_point},
                              {8, 2, true, Scheme::symmetric},
                              {8, 1, false, Scheme::zero_point}})
      weights(Format::grouped, grouping);
    norms();
    layers();
    activations();
    attention<float>("float32 cache", 22);
    attention<Half>("float16 cache", 22);
    attention<float>("wide heads", 512);
    sampling();
    drafting();
  }

 private:
  Floats noise(int64_t count) {
    Floats x(count);
    for (float& each : x) each = int(random_() % 4001) / 1000.f - 2;
    return x;
  }

  // Each row is an output.
  ForwardBatch batch(const std::vector<Row>& rows) {
    rows_ = rows, count_ = rows.size(), chosen_.assign(count_, 0);
    return {&count_, &count_, rows_.data(), view<int64_t>(drafts_, kNodes), chosen_.data(), count_, count_};
  }

  static std::vector<Row> text(int64_t begin, int64_t end) {
    std::vector<Row> rows;
    for (int64_t at = begin; at < end; at++) rows.push_back({at, 0, at, at, 0, 1, at + 1});
    return rows;
  }

  // A root with two children, the second of which has one.
  static std::vector<Row> tree(int64_t base) {
    return {{0, 0, base, base, 0, 0b1, base + 1},
            {0, 0, base + 1, base, 1, 0b11, base + 2},
            {0, 0, base + 1, base, 2, 0b101, base + 2},
            {0, 0, base + 2, base, 3, 0b1101, base + 3}};
  }

  void weights(Format format, Grouping grouping = {}) {
    const int64_t channels = 75, columns = 150, most = 27;
    const std::string label = " in format " + std::to_string(int(format)) +
                              (grouping.bits ? "/" + std::to_string(grouping.bytes()) : "");
    Floats table = noise(16), importance(columns, 1), x = noise(most * columns);
    for (int parts : {1, 2}) {
      int64_t tiles = ceil_div(channels, kTile) * parts, blocks = tiles * ceil_div(columns, kBlock);
      Floats bias = noise(tiles * kTile), source = noise(channels * columns);
      Weight weight = {format, nullptr, bias.data(), channels, columns, parts, table.data(), grouping};
      Floats factors = noise(tiles * kTile);
      if (format == Format::nvfp4) weight.factors = factors.data();
      weight.blocks = operator new(blocks * weight.block_bytes(), kAligned);
      // Imported blocks get any codes, and behind them bytes that are small numbers in every type.
      for (int64_t b = 0; b < blocks && format >= Format::table4; b++) {
        int64_t codes = format == Format::float8 || grouping.bits == 8 ? sizeof(Codes<8>) : sizeof(Codes<4>);
        int small = grouping.half ? 0x10 : format == Format::mxfp4 ? 0x78 : 0x38;
        for (int64_t i = 0; i < weight.block_bytes(); i++)
          weight.block<uint8_t>(b)[i] = i < codes ? random_() : small + random_() % 2;
      }
      const bool rounds = format >= Format::mxfp4;
      for (int64_t i = 0; i < most * columns && rounds; i++)  // All sets round these alike.
        x[i] = i % columns % kNvGroup == 0   ? 127 / 64.f
               : i % columns % kNvGroup == 1 ? 0
                                             : (int(random_() % 121) - 60) / 64.f;
      auto pack = [&](const Kernels& by) {
        for (int part = 0; part < parts && format < Format::table4; part++)
          by.pack(pool_, {source.data(), Format::float32, importance.data(), channels, 0, part, weight});
      };
      pack(kernels_);
      if (parts == 1) {
        Floats& out = results["embed" + label] = Floats((channels + 1) * columns);
        kernels_.embed(pool_, {weight, batch(text(0, channels + 1)), view<float>(out, columns), false});
      }
      if (format == Format::int4) pack(*portable_kernels());  // a near tie of grids may fall either way

      auto linear = [&](int64_t rows) {  // the last ones
        Floats out(rows * channels);
        kernels_.linear(pool_, {{&x[(most - rows) * columns], rows, columns},
                                weight,
                                view<float>(out, channels),
                                &rows,
                                parts == 2 ? Activation::silu : Activation::gelu,
                                rounds && parts == 1});
        return out;
      };
      Floats& whole = results["linear of " + std::to_string(parts) + label] = linear(most);
      for (int64_t rows = 1; rows <= 13; rows++)
        expect(linear(rows) == Floats(whole.end() - rows * channels, whole.end()),
               name_ + ": the bits of " + std::to_string(rows) + " rows" + label);
      operator delete(weight.blocks, kAligned);
    }
  }

  void norms() {
    const int64_t rows = 9, width = 70;
    Floats gain = noise(width), bias = noise(width), deltas = noise(2 * rows * width);
    for (bool centred : {false, true}) {
      Floats &out = results[centred ? "layer norm" : "RMS norm"] = Floats(rows * width),
             x = noise(rows * width);
      Norm norm = {gain.data(), centred ? bias.data() : nullptr, 1e-5f};
      const float scale = 0.3f;
      kernels_.add_norm(pool_, {view<float>(x, width), view<const float>(deltas, width), norm,
                                view<float>(out, width), &rows, centred ? nullptr : &scale});
    }
  }

  template <class T>
  void attention(const std::string& label, int64_t d) {
    const int64_t heads = 3, group = 2, width = round_up(d, kTile), base = 37, wide = heads * (group + 2) * d;
    std::vector<int32_t> pages = {2, 0, 1};
    std::vector<T> keys(heads * pages.size() * width * kPage), values(keys.size());
    KVCache cache = {
        keys.data(), values.data(), sizeof(T) == 2, 1, heads, 3, d, width, view<const int32_t>(pages, 3)};
    Floats rope = noise((base + 4) * d), gains = noise(3 * d), scales = noise(base + 4),
           sinks = noise(heads * group);
    auto pass = [&](const std::vector<Row>& rows, Floats qkv) {
      const int64_t columns = qkv.size() / rows.size();
      Floats out(rows.size() * heads * group * d);
      ForwardBatch now = batch(rows);
      kernels_.rope_store(
          pool_, {view<float>(qkv, columns), view<const float>(rope, d), view<const float>(gains, d), 1e-5f,
                  cache, 0, now, scales.data(), columns < wide});
      kernels_.attend(pool_, {view<const float>(qkv, columns), cache, 0, now,
                              view<float>(out, heads * group * d), 30, 1.f / d, sinks.data()});
      return out;
    };
    results["a prompt, " + label] = pass(text(0, base), noise(base * wide));
    Floats qkv = noise(4 * wide);
    Floats& drafted = results["a tree, " + label] = pass(tree(base), qkv);
    chosen_[1] = kOffPath;
    kernels_.commit(pool_, {cache, {&count_, &count_, rows_.data(), {}, chosen_.data(), 4, 4}});
    Floats alone = pass(text(base + 2, base + 3), Floats(qkv.end() - wide, qkv.end()));
    expect(std::equal(alone.rbegin(), alone.rend(), drafted.rbegin()),
           name_ + ": the bits of a node, " + label);
    expect(pass(text(base + 2, base + 3), Floats(qkv.end() - wide, qkv.end() - 2 * heads * d)) == alone,
           name_ + ": the bits of queries alone, " + label);
  }

  void layers() {
    const int64_t rows = 4, hidden = 39, width = 21, experts = 5;
    Floats x = noise(rows * hidden), router = noise(rows * experts), ones(hidden, 1),
           &mixed = results["experts"] = x;
    Weight up = {Format::float32, nullptr, nullptr, experts * width, hidden, 2},
           down = {Format::float32, nullptr, nullptr, experts * hidden, width, 1};
    Floats biases[2], shares = noise(experts);
    for (Weight* weight : {&up, &down}) {
      Floats& bias = biases[weight == &up] = noise(round_up(weight->channels, kTile) * weight->parts);
      weight->bias = bias.data();
      weight->blocks = operator new(ceil_div(weight->channels, kTile) * weight->parts * weight->block_bytes(),
                                    kAligned);
      for (int part = 0; part < weight->parts; part++)
        kernels_.pack(pool_, {noise(weight->channels * weight->columns).data(), Format::float32, ones.data(),
                              weight->channels, 0, part, *weight});
    }
    run_experts(kernels_, pool_,
                {view<const float>(x, hidden), view<const float>(router, experts), 2, Scoring::all, up, down,
                 view<float>(mixed, hidden), &rows, Activation::clamped_swiglu, false, shares.data()});
    for (Weight* weight : {&up, &down}) operator delete(weight->blocks, kAligned);
    auto gains = noise(hidden - 3);
    kernels_.norm_columns(pool_, {view<float>(results["a norm of some columns"] = noise(x.size()), hidden), 3,
                                  4, (hidden - 3) / 4, Norm{gains.data(), nullptr, 1e-5f}, &rows});
    kernels_.multiply(pool_, {view<float>(results["a product"] = noise(rows * width), width),
                              view<const float>(x, hidden), hidden - width, &rows});

    const int64_t keys = 13, values = 131, channels = 2 * keys + 2 * values,
                  inputs = channels + 2 * values + 4, size = keys * values + 4 * (2 * keys + values);
    Floats in = noise(rows * inputs), taps = noise(4 * channels), decay = noise(4), gain = noise(values);
    Floats &states = results["states"] = Floats(2 * 2 * size),
           &read = results["a recurrence"] = Floats(rows * 2 * values);
    const StateSlots slots = {0, 0, 1, 2};
    ForwardBatch now = batch(tree(0));
    for (bool commit : {false, true})
      kernels_.recur(pool_, {view<const float>(in, inputs),
                             view<const float>(taps, channels),
                             view<const float>(decay, 2),
                             {gain.data(), nullptr, 1e-6f},
                             1,
                             keys,
                             values,
                             view<float>(states, size),
                             &slots,
                             now,
                             view<float>(read, 2 * values),
                             commit});
  }

  // Each input, of either sign and any size, goes through a weight of one.
  void activations() {
    Floats x;
    for (float size = 1e-20f; size < 1e20f; size *= 1.1f) x.insert(x.end(), {size, -size});
    const int64_t rows = x.size();
    alignas(64) Float32Block one = {{{1}}};
    auto errs_by = [&](Activation activation, double (*exact)(double)) {
      Floats out(rows);
      kernels_.linear(pool_, {view<const float>(x, 1),
                              {Format::float32, &one, nullptr, 1, 1, 1},
                              view<float>(out, 1),
                              &rows,
                              activation});
      double worst = 0;
      for (int64_t i = 0; i < rows; i++) {
        double error = std::fabs(out[i] - exact(x[i])) / (std::fabs(exact(x[i])) + 1e-30);
        worst = std::max(worst, std::isnan(error) ? 1 : error);
      }
      return worst;
    };
    expect(errs_by(Activation::softcap, [](double y) { return 30 * std::tanh(y / 30); }) < 5e-7,
           name_ + ": softcap");
    expect(errs_by(Activation::sigmoid, [](double y) { return 1 / (1 + std::exp(-y)); }) < 5e-7,
           name_ + ": sigmoid");
  }

  void sampling() {
    const int64_t vocabulary = 301, seed = 7, top = 5;
    Floats logits = noise(4 * vocabulary), bias = noise(vocabulary), proposals(kNodes * vocabulary);
    std::vector<int32_t> seen(vocabulary);
    for (int32_t& each : seen) each = random_() % 4;
    float* room = proposals.data();
    SamplingParams cases[] = {
        {0, 0, 0, 0, 1, 0, 0, 0}, {0.8f, 50, 0.9f, 0.01f, 1.2f, 0.1f, 0.1f, 0}, {1.5f, 0, 0, 0, 1, 0, 0, 1}};
    for (const SamplingParams& settings : cases) {
      Sampler sampler = {&settings, &seed, view<const float>(bias, vocabulary),
                         view<int32_t>(seen, vocabulary), &room};
      std::vector<int64_t> tokens(4 * top);
      Floats scores(4 * top), values(4 * (top + 1));
      Floats& all = results["sampling at " + std::to_string(settings.temperature)];
      auto rows = view<const float>(logits, vocabulary);
      ForwardBatch now = batch(tree(3));
      kernels_.propose(pool_, {rows, now, sampler, view<int64_t>(tokens, top), view<float>(scores, top)});
      all.insert(all.end(), tokens.begin(), tokens.end());
      now.drafts[0][1] = tokens[0];
      kernels_.accept(pool_, {rows, now, sampler});
      expect(chosen_[1] >= 0, name_ + ": a model accepts its own draft");
      kernels_.logprobs(pool_, {rows, now, view<int64_t>(tokens, top), view<float>(values, top + 1)});
      all.insert(all.end(), chosen_.begin(), chosen_.end());
      for (const Floats& some : {scores, values}) all.insert(all.end(), some.begin(), some.end());
      std::vector<int32_t> mask(ceil_div(vocabulary, 32)), mask_rows(4);
      mask.back() = 1 << (vocabulary - 1) % 32;
      kernels_.accept(pool_, {rows, now, sampler, view<const int32_t>(mask, mask.size()), mask_rows.data()});
      expect(chosen_[0] == vocabulary - 1, name_ + ": a mask leaves one token");
    }
  }

  void drafting() {
    const int64_t width = 39, vocabulary = 301, rank = 11, start = 1, previous[] = {3, 0, 1, -1}, seed = 7;
    ForwardBatch now = batch(tree(kPage - 5));
    Floats x = noise(4 * width), fixed = noise(4 * width), dynamic = noise(4 * 4 * 3);
    Floats &states = results["stored hidden states"] = noise(kPage * width), &loaded = results["loaded"] = x;
    const int32_t page = 0;
    HiddenCache cache = {view<float>(states, width), {&page, 1, 1}};
    for (auto mode : {MoveHidden::verified, MoveHidden::drafted, MoveHidden::load})
      kernels_.move_hidden(pool_, {mode, view<float>(loaded, width), cache, now});
    std::vector<Row> roots(4);
    int64_t count = 0, outputs = 0;
    kernels_.as_roots(pool_, {now, &count, &outputs, roots.data()});
    const Row& last = roots.back();
    expect(count == 4 && outputs == 4 && last.position == last.base && last.node == 0 && last.ancestors == 1,
           name_ + ": a node becomes a root");
    Floats& convolved = results["a convolution"] = Floats(x.size());
    kernels_.convolve(
        pool_, {view<const float>(x, width), view<const float>(fixed, width), view<const float>(dynamic, 12),
                1, previous, view<float>(convolved, width), now.count});

    Floats logits = noise(4 * vocabulary), gates = noise(4 * rank), codes = noise(vocabulary * rank),
           out(logits.size());
    auto rows = view<const float>(logits, vocabulary), narrow = view<const float>(gates, rank);
    auto keep = [&](const char* what) {
      for (float each : out) results[what].push_back(std::max(each, -99.f));
    };
    std::vector<int32_t> ids(vocabulary), seen(7);
    for (int32_t& each : ids) each = random_() % (vocabulary + 1) - 1;
    kernels_.gather_logits(pool_, {rows, rows, ids.data(), {&start, now}, view<float>(out, vocabulary)});
    keep("gathered logits");
    kernels_.rescore(pool_, {rows,
                             narrow,
                             narrow,
                             view<const float>(codes, rank),
                             5,
                             {&start, now},
                             view<float>(out, vocabulary)});
    keep("rescored logits");

    for (int32_t& each : ids) each = random_() % seen.size();
    Floats bias = noise(seen.size()), &scores = results["another tokenizer's ranking"] = Floats(4 * 5);
    std::vector<int64_t> tokens(scores.size());
    const SamplingParams settings = {0.8f, 50, 0, 0, 1.2f, 0, 0, 0};
    Sampler sampler = {&settings, &seed, view<const float>(bias, 7), view<int32_t>(seen, 7), nullptr};
    kernels_.propose(pool_,
                     {rows, now, sampler, view<int64_t>(tokens, 5), view<float>(scores, 5), ids.data()});
  }

  static constexpr std::align_val_t kAligned{64};
  const std::string name_;
  const Kernels& kernels_;
  Pool pool_;
  std::minstd_rand random_;
  std::vector<Row> rows_;
  std::vector<int64_t> drafts_ = std::vector<int64_t>(kNodes), chosen_;
  int64_t count_ = 0;
};

// Far more threads than cores, which fall asleep now and then. Each item must run once.
void crowd() {
  Pool pool(17);
  std::vector<int> visits(100);
  for (int turn = 1; turn <= 300; turn++) {
    if (turn % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    pool.run(visits.size(), 1 + turn % 3, [&](int64_t item, int) {
      visits[item]++;
      if (item % 16 == 0) std::this_thread::yield();
    });
    expect(visits == std::vector<int>(visits.size(), turn), "each item runs once");
  }
}

// Trees of every kind, grown as far as their buffers allow.
void trees() {
  std::minstd_rand random;
  for (Growth growth : {Growth::planned, Growth::likeliest, Growth::chain}) {
    std::vector<Tree> tree(1);
    std::vector<int64_t> tokens(kNodes * kBranches), drafts(kNodes), table(2 + kNodes * sizeof(Row) / 8);
    std::vector<int32_t> guess(kNodes - 1, 3);
    Floats scores(tokens.size());
    for (size_t i = 0; i < tokens.size(); i++)
      tokens[i] = i % kBranches, scores[i] = -float(i % kBranches) - random() % 100 / 101.f;
    CostTable costs = {{}, {}, 0, 1, 1, {0.9f}, {}, {}};
    std::fill_n(costs.continues, kLongestMatch + 1, 0.99f),
        std::fill_n(costs.copies, kLongestMatch + 1, 0.9f);
    Shape shape = {growth, kNodes - 1, kNodes - 1, 0,    kNodes - 1, 1, 16, 5,
                   0,      kNodes - 1, kNodes - 1, -768, 1,          1, 0,  0};
    const SamplingParams settings = {};
    const int64_t one = 1;
    const Row root = {7, 0, 9, 9, 0, 1, 10};
    ForwardBatch plain = {&one, &one, &root, {}, nullptr, kNodes, kNodes};
    for (int pass = 1; pass < kNodes; pass++)
      grow({tree.data(), &shape, view<const int32_t>(guess, kNodes - 1), &costs,
            view<const int64_t>(tokens, kBranches), view<const float>(scores, kBranches), &settings, plain,
            table.data(), view<int64_t>(drafts, kNodes), pass == kNodes - 1});
    expect(table[1] == kNodes && shape.ranked > 16, "a tree grows to its full size");
  }
}

int main() {
  crowd();
  trees();
  auto expected = Run(instruction_sets().back(), 1).results;
  for (InstructionSet set : instruction_sets()) {
    auto found = Run(set, 5).results;
    expect(found == Run(set, 1).results, std::string(set.name) + ": the same bits on one thread");
    for (auto& [what, values] : expected) {
      float peak = 0;
      size_t close = 0;
      for (float value : values) peak = std::max(peak, std::fabs(value));
      for (size_t i = 0; i < values.size(); i++)
        close += std::fabs(found[what][i] - values[i]) <= 1e-5f * peak;
      double needed = what == "embed in format " + std::to_string(int(Format::int4)) ? 0.99 : 1;
      expect(peak > 0 && close >= needed * values.size(), set.name + (": " + what));
    }
    std::printf("%s\n", set.name);
  }
  return failures != 0;
}
