// Modifications, each as a program and again as plain C++.
#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "base/host_tensor.h"

namespace keel::attention::cpu {

struct Pair {
  int64_t batch;
  int64_t head;
  int64_t query;
  int64_t key;
};

struct Example {
  std::string program{};
  std::vector<HostTensor> captures{};
  std::function<bool(Pair)> keep = [](Pair) { return true; };
  std::function<double(double, Pair)> score = [](double score, Pair) { return score; };
  std::function<double(double, Pair)> slope = [](double, Pair) { return 1; };
};

// Nodes 0 to 6 are the score, batch, head, query, key, query - key, and true.
inline std::string after_leaves(const std::string& lines) {
  return "score float\nbatch int\nhead int\nquery int\nkey int\nsub int 3 4\nconst bool 1\n" +
         lines;
}

inline Example causal_alibi() {
  return {.program = after_leaves("const int -1\nsub int 7 2\ncast float 8\nexp2 float 9\n"
                                  "cast float 5\nmul float 10 11\nsub float 0 12\n"
                                  "less_equal bool 4 3\nreturn 13 14\n"),
          .keep = [](Pair p) { return p.key <= p.query; },
          .score =
              [](double score, Pair p) {
                return score - std::ldexp(p.query - p.key, static_cast<int>(-1 - p.head));
              }};
}

inline Example window(int64_t reach) {
  return {.program = after_leaves("abs int 5\nconst int " + std::to_string(reach) +
                                  "\nless_equal bool 7 8\nreturn 0 9\n"),
          .keep = [reach](Pair p) { return std::abs(p.query - p.key) <= reach; }};
}

// Keeps the distances that are 0 or a power of two, which only a scan of their values can bound.
inline Example dilated() {
  return {.program = after_leaves("abs int 5\nconst int 1\nsub int 7 8\nand int 7 9\nconst int "
                                  "0\nequal bool 10 11\nreturn 0 12\n"),
          .keep = [](Pair p) {
            const int64_t distance = std::abs(p.query - p.key);
            return (distance & (distance - 1)) == 0;
          }};
}

inline Example checkerboard() {
  return {.program = after_leaves(
              "add int 3 4\nadd int 7 2\nconst int 3\nmod int 8 9\ncast bool 10\nreturn 0 11\n"),
          .keep = [](Pair p) { return (p.query + p.key + p.head) % 3 != 0; }};
}

// Each batch has documents of another length.
inline Example documents(int64_t batches, int64_t length) {
  const auto id = [](int64_t batch, int64_t position) { return position / (150 - 53 * batch); };
  const HostTensor ids(DType::kInt64, {batches, length});
  for (int64_t index = 0; index < batches * length; ++index) {
    ids.element<int64_t>(index) = id(index / length, index % length);
  }
  return {.program = after_leaves("load int 0 1 3\nload int 0 1 4\nequal bool 7 8\nreturn 0 9\n"),
          .captures = {ids},
          .keep = [id](Pair p) { return id(p.batch, p.query) == id(p.batch, p.key); }};
}

inline Example soft_cap() {
  return {.program = after_leaves(
              "const float 2\ndiv float 0 7\ntanh float 8\nmul float 7 9\nreturn 10 6\n"),
          .score = [](double score, Pair) { return 2 * std::tanh(score / 2); },
          .slope = [](double score, Pair) { return 1 - std::pow(std::tanh(score / 2), 2); }};
}

// The score and the slope are NaN wherever the mask drops a pair.
inline Example nan_where_masked() {
  const auto factor = [](Pair p) { return std::sqrt(static_cast<double>(p.query - p.key)) / 16; };
  return {.program = after_leaves("cast float 5\nsqrt float 7\nconst float 16\ndiv float 8 9\nmul "
                                  "float 0 10\nless_equal bool 4 3\nreturn 11 12\n"),
          .keep = [](Pair p) { return p.key <= p.query; },
          .score = [factor](double score, Pair p) { return score * factor(p); },
          .slope = [factor](double, Pair p) { return factor(p); }};
}

// Adds bias[query, key], and rounds the sum to float32 as the program does.
inline Example bias(int64_t queries, int64_t keys,
                    const std::function<float(int64_t, int64_t)>& value) {
  const HostTensor table(DType::kFloat32, {queries, keys});
  for (int64_t index = 0; index < queries * keys; ++index)
    table.set(index, value(index / keys, index % keys));
  return {.program = after_leaves("load float 0 3 4\nadd float 0 7\nreturn 8 6\n"),
          .captures = {table},
          .score = [value](double score, Pair p) {
            return static_cast<float>(score + value(p.query, p.key));
          }};
}

}  // namespace keel::attention::cpu
