remat_add_layer(runtime
  SOURCES
    autograd/backward.cc autograd/graph.cc
    engine/candidates.cc engine/engine.cc engine/engine_writes.cc engine/lineage.cc engine/residency.cc engine/runner.cc
    context.cc dims.cc dtype.cc executor.cc memory.cc modes.cc op_ledger.cc spec.cc stats.cc tensor.cc transfer.cc
  USES device
  LIBRARIES absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::function_ref nlohmann_json::nlohmann_json)
