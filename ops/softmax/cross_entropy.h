#pragma once

#include <remat/ops/common.h>

namespace remat::internal {

// Both work on the first `classes` columns of dense rows, and record no gradient.
// Each row's loss, and its statistics.
Results cross_entropy_rows(const Tensor& logits, int64_t classes, const Tensor& labels,
                           const CrossEntropyOptions& options);
// Overwrites those columns with their gradient.
void overwrite_with_gradient(const Tensor& logits, int64_t classes, const Tensor& labels, const Tensor& statistics,
                             const Tensor& losses_grad, const CrossEntropyOptions& options);

// For a target that holds each class's probability.
Tensor soft_cross_entropy(const Tensor& input, const Tensor& target, const CrossEntropyOptions& options);

void require_smoothing(const char* op, const CrossEntropyOptions& options);
void require_labels(const char* op, const Tensor& target, const CrossEntropyOptions& options);
// How many labels are not ignored, in float32.
Tensor count_labels(const Tensor& labels, const CrossEntropyOptions& options);

}  // namespace remat::internal
