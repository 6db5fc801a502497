// Several elementwise operators as one launch. opdock/device/_compile finds the chains in a graph.
#pragma once

#include "lowering/pointwise.h"

namespace opdock_torch {

// One operator of a chain.
struct Step {
    enum class Kind {
        // A row of the pointwise table, with the arguments of its schema.
        Pointwise,
        // (tensor, dtype)
        Convert,
        // (the tensor whose shape it has or None, number, dtype)
        Fill,
        // (target, tensor), as in `copy_`
        Write,
        // (tensor, dtype, dimensions, keepdim). These can only be the last step, and the only output.
        Sum,
        Maximum,
        Minimum,
    };

    // An argument that is not a constant. The chain's values are its inputs, and then the result of each step.
    struct Link {
        size_t argument;
        size_t value;
    };

    Kind kind;
    PointwiseFormula formula;
    std::vector<c10::IValue> arguments;
    std::vector<Link> links;
};

struct ChainOutput {
    size_t step;
    // For a new tensor, its dimensions from the longest stride to the shortest.
    std::vector<int64_t> order;
};

struct ChainCost {
    size_t instructions;
    int64_t integers;
    int64_t reals;
    // Whether it has an elementary function other than a square root.
    bool has_function;
};

// Shapes, dtypes and numbers are taken from each call. Every step rounds its result to its dtype, so a chain gives the
// same values as its operators would one by one.
class Chain {
  public:
    Chain(std::string name, std::vector<Step> steps, std::vector<ChainOutput> outputs);

    // Gives the outputs, or nothing if it declines. Then nothing was written, and the operators must run one by one.
    std::optional<std::vector<at::Tensor>> run(std::vector<c10::IValue> inputs) const;

    // Of the program that `run` would launch, or nothing if it would decline.
    std::optional<ChainCost> cost(std::vector<c10::IValue> inputs) const;

  private:
    class Call;

    std::string name_;
    std::vector<Step> steps_;
    std::vector<ChainOutput> outputs_;
};

} // namespace opdock_torch
