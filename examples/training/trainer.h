// The loop, the checkpoints and the statistics that the training programs share.
#pragma once

#include "training/run_files.h"
#include "training/task.h"

namespace examples {

bool stop_requested();
// The sums of the ranks' numbers; nothing if any rank has been asked to stop, and so left its part of a test undone.
std::optional<std::vector<double>> totals_of_test(std::vector<double> own);
// Over all ranks.
void print_accuracy(int64_t correct, int64_t seen);
// Loads the weights that fit. Only names that begin with `head` may be missing or of another shape: they stay new.
void load_all_but_new_head(remat::nn::Module& model, const remat::NamedTensors& weights, const std::string& path,
                           const std::string& head = "");

int run_training(int argc, char** argv, Usage usage, const MakeTask& make_task,
                 const NameOwnFiles& name_own_files = {});

}  // namespace examples
