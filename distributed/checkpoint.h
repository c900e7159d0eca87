// Checkpoints of a whole job. The file is an ordinary checkpoint, so any number of ranks, or one process, resumes it.
#pragma once

#include <remat/nn/files/serialize.h>

namespace remat::distributed {

// All ranks call it, and rank 0 writes the file. It also holds every rank's random generator, and all of an optimizer's
// state that is sharded. If it cannot be written, all ranks throw.
void save_checkpoint(const std::string& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const Progress& progress, const CheckpointOptions& options = {});
// Each rank reads the file for itself. One that was not in the job that saved it gets a generator with a seed of its
// own.
int64_t load_checkpoint(const std::string& path, nn::Module& model, optim::Optimizer& optimizer,
                        const Metadata& settings = {}, amp::GradScaler* scaler = nullptr);

// A seed for this rank's dropout and other random ops. Rank 0 keeps the one given.
uint64_t seed_of_rank(uint64_t seed);

}  // namespace remat::distributed
