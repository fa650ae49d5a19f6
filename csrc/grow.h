// Grows each request's draft tree, and lays out the rows of the next pass. It needs no vectors, so one
// build serves every instruction set. specfast/backends/trees.py explains the fields.
#pragma once

#include "ops.h"

namespace specfast {

constexpr int kBranches = 8, kLongestMatch = 21;
constexpr float kMinProbability = 0.01f, kFixedSharpness = 1, kMissSteps = 256;

enum class Growth : int32_t { planned, likeliest, chain };

struct Shape {
  Growth growth;
  int32_t nodes, depth, guess_start, guess_length, match, width, draft_base, block, ranked_depth, most_passes,
      miss;
  int32_t ranked, fresh, first, passes;
};

struct Tree {
  uint64_t ancestors[kNodes];
  int32_t tokens[kNodes], depths[kNodes];
  float probabilities[kNodes];
  int32_t rankings[kNodes], parent_rankings[kNodes], queued[kNodes];
  int64_t keys[kNodes];
  uint64_t draft_ancestors[kNodes];
  int32_t candidates[kNodes][kBranches];
  float logits[kNodes][kBranches];
  int32_t pass_rows[kNodes];
  int32_t size, selected;
  float expected;
  int32_t wanted;
  float surplus;
  int32_t first;
};

struct CostTable {
  float nodes[kNodes], expansions[kNodes], draft_pass, sharpness, child_weight, child_probabilities[kNodes];
  float continues[kLongestMatch + 1], copies[kLongestMatch + 1];
};

struct Grow {
  Tree* trees;
  Shape* shapes;
  Matrix<const int32_t> guesses;
  const CostTable* costs;
  Matrix<const int64_t> tokens;
  Matrix<const float> scores;
  const SamplingParams* settings;
  ForwardBatch plain;
  int64_t* table;  // This is the next pass's batch: its count, its outputs and its rows.
  Matrix<int64_t> drafts;
  bool last;
};

class TreeGrower {
 public:
  TreeGrower(const Grow& op, int64_t index)
      : tree_(op.trees[index]),
        shape_(op.shapes[index]),
        costs_(*op.costs),
        guess_(op.guesses.data + shape_.guess_start),
        planned_(shape_.growth == Growth::planned) {}

  void take_rankings(const Grow& op, float temperature) {
    for (int i = 0; i < shape_.fresh; i++) {
      int ranking = shape_.ranked - shape_.fresh + i, row = shape_.first + i;
      for (int k = 0; k < kBranches; k++) {
        tree_.candidates[ranking][k] = int32_t(op.tokens[row][k]);
        tree_.logits[ranking][k] =
            (op.scores[row][k] - op.scores[row][0]) * (temperature > 0 ? temperature : 1);
      }
    }
  }

  void find_likeliest() {
    std::fill_n(tree_.probabilities, kNodes, 0.f);
    tree_.probabilities[0] = 1, tree_.ancestors[0] = 1, tree_.tokens[0] = tree_.depths[0] = 0;
    tree_.rankings[0] = shape_.ranked ? 0 : -1, tree_.parent_rankings[0] = -1;
    int most = std::min(shape_.nodes * (planned_ ? 2 : 1), kNodes - 1);
    for (tree_.size = 1; tree_.size <= most; tree_.size++) {
      offer_children(tree_.size - 1);
      if (waiting_.empty() || waiting_.front().probability <= (planned_ ? kMinProbability : 0)) break;
      std::pop_heap(waiting_.begin(), waiting_.end());
      add(waiting_.back());
      waiting_.pop_back();
    }
  }

  // Selects the nodes that the target should verify, and queues those that the drafter should expand.
  void choose() {
    float total = 0, best = -INFINITY, one_more = -INFINITY;
    for (int node = 0; node < tree_.size && node <= shape_.nodes; node++) {
      total += tree_.probabilities[node];
      if (!planned_ || total - costs_.nodes[node] > best)
        best = total - costs_.nodes[node], tree_.selected = node, tree_.expected = total;
      if (node < shape_.nodes) one_more = std::max(one_more, total - costs_.nodes[node + 1]);
    }
    // One more node would have to beat this probability, to pay for a row or to take another's.
    float row_cost = std::max(best - one_more, 0.f), gain = 0;
    int end = planned_ ? tree_.selected + 1 : std::min(tree_.size, shape_.nodes), queued = 0;
    std::fill_n(tree_.queued, kNodes, -1);
    int width = shape_.passes + 1 < shape_.most_passes ? std::min(shape_.width, kNodes - shape_.ranked) : 0;
    for (int node = 1; node < end && queued < width; node++) {
      if (tree_.rankings[node] >= 0 || tree_.parent_rankings[node] < 0) continue;
      if (tree_.depths[node] >= shape_.ranked_depth) continue;
      tree_.queued[node] = queued++;
      float found = 0;
      for (float probability : costs_.child_probabilities)
        found += std::max(tree_.probabilities[node] * probability - row_cost, 0.f);
      gain += found * costs_.child_weight * (1 - guess_probability(node));
      float surplus = planned_ ? gain - costs_.expansions[queued] : INFINITY;
      if (!planned_ || surplus > tree_.surplus) tree_.wanted = queued, tree_.surplus = surplus;
    }
  }

 private:
  struct Child {
    float probability;
    int place, parent, token;  // Of equally likely children, the one with the lowest place goes first.
    bool operator<(const Child& other) const {
      return probability != other.probability ? probability < other.probability : place > other.place;
    }
  };

  bool has_guess(int node) const {
    return on_guess_ >> node & 1 && tree_.depths[node] < std::min(shape_.guess_length, shape_.depth);
  }

  float guess_probability(int node) const {
    if (!has_guess(node) || !planned_) return has_guess(node);
    int match = shape_.match ? std::min(shape_.match + tree_.depths[node], kLongestMatch) : 0;
    return (tree_.rankings[node] < 0 ? costs_.continues : costs_.copies)[match];
  }

  void offer(int parent, int place, int token, float probability) {
    waiting_.push_back({tree_.probabilities[parent] * probability, place, parent, token});
    std::push_heap(waiting_.begin(), waiting_.end());
  }

  void offer_children(int node) {
    int ranking = tree_.rankings[node], guess = has_guess(node) ? guess_[tree_.depths[node]] : -1;
    float copies = guess_probability(node);
    if (ranking >= 0 && tree_.depths[node] < shape_.depth) {
      float sharpness = planned_ ? costs_.sharpness : kFixedSharpness, weights[kBranches], total = 0;
      for (int k = 0; k < kBranches; k++)
        total += weights[k] = std::exp(sharpness * tree_.logits[ranking][k]);
      total += std::exp(shape_.miss / kMissSteps) * total * total;
      for (int k = 0; k < kBranches && tree_.logits[ranking][k] > -INFINITY; k++) {
        int token = tree_.candidates[ranking][k];
        float probability = shape_.growth == Growth::chain ? k == 0 : weights[k] * (1 - copies) / total;
        if (token == guess) probability += copies, guess = -1;
        offer(node, node * kBranches + k, token, probability);
      }
    }
    if (guess >= 0) offer(node, kNodes * kBranches, guess, copies);
  }

  void add(const Child& child) {
    int node = tree_.size, parent = child.parent, above = tree_.rankings[parent];
    int depth = tree_.depths[parent] + 1, ranking = shape_.block && depth < shape_.ranked ? depth : -1;
    for (int i = 1; !shape_.block && above >= 0 && i < shape_.ranked; i++)
      if (tree_.keys[i] == int64_t(child.token) * kNodes + above) ranking = i;
    if (has_guess(parent) && guess_[depth - 1] == child.token) on_guess_ |= uint64_t(1) << node;
    tree_.probabilities[node] = child.probability, tree_.tokens[node] = child.token,
    tree_.depths[node] = depth;
    tree_.rankings[node] = ranking, tree_.parent_rankings[node] = above;
    tree_.ancestors[node] = tree_.ancestors[parent] | uint64_t(1) << node;
  }

  Tree& tree_;
  const Shape& shape_;
  const CostTable& costs_;
  const int32_t* guess_;
  const bool planned_;
  uint64_t on_guess_ = 1;  // The nodes whose path is the start of the guess have a bit each.
  std::vector<Child> waiting_;
};

inline Row* add_target_rows(const Tree& tree, const Row& root, int64_t* drafts, Row* row) {
  *row++ = root;
  for (int node = 1; node <= tree.selected; node++) {
    int64_t depth = tree.depths[node];
    drafts[node] = tree.tokens[node];
    *row++ = {0,    root.req_index,       root.base + depth,          root.base,
              node, tree.ancestors[node], root.noise_position + depth};
  }
  return row;
}

inline Row* add_draft_rows(Tree& tree, Shape& shape, const Row& root, int64_t* drafts, Row* row) {
  for (int node = 1; node < tree.size; node++) {
    if (tree.queued[node] < 0 || tree.queued[node] >= shape.fresh) continue;
    int64_t depth = tree.depths[node], above = tree.parent_rankings[node], index = shape.ranked++;
    uint64_t ancestors = (above ? tree.draft_ancestors[above] : 1) | uint64_t(1) << index;
    drafts[index] = tree.tokens[node];
    tree.keys[index] = drafts[index] * kNodes + above, tree.draft_ancestors[index] = ancestors;
    *row++ = {0,     root.req_index, shape.draft_base + depth,   shape.draft_base,
              index, ancestors,      root.noise_position + depth};
  }
  return row;
}

inline void grow(const Grow& op) {
  int64_t count = *op.plain.outputs;
  float surplus = 0;
  for (int64_t index = 0; index < count; index++) {
    Tree& tree = op.trees[index];
    tree.wanted = 0, tree.surplus = 0;
    if (!op.shapes[index].fresh && op.shapes[index].passes) continue;
    TreeGrower grower(op, index);
    grower.take_rankings(op, op.settings[op.plain.rows[index].req_index].temperature);
    grower.find_likeliest();
    grower.choose();
    surplus += tree.surplus;
  }
  Row *first = reinterpret_cast<Row*>(op.table + 2), *row = first;
  for (int64_t index = 0; index < count; index++) {
    Tree& tree = op.trees[index];
    Shape& shape = op.shapes[index];
    const Row& root = op.plain.rows[index];
    tree.first = int32_t(row - first);
    if (op.last) {
      row = add_target_rows(tree, root, op.drafts[root.req_index], row);
    } else {
      shape.first = tree.first;
      shape.fresh = tree.pass_rows[shape.passes++] = surplus > op.costs->draft_pass ? tree.wanted : 0;
      row = add_draft_rows(tree, shape, root, op.drafts[root.req_index], row);
    }
  }
  op.table[1] = row - first;
  if (op.last) row = std::copy(op.plain.rows + count, op.plain.rows + *op.plain.count, row);
  op.table[0] = row - first;
}

}  // namespace specfast
