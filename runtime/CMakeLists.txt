remat_add_layer(runtime
  SOURCES
    autograd/backward.cc autograd/graph.cc
    engine/candidates.cc engine/engine.cc engine/engine_writes.cc engine/lineage.cc
    engine/lineage_ancestry.cc engine/residency.cc engine/runner.cc
    planning/annealer.cc planning/autopilot.cc planning/graph.cc planning/online_schedule.cc planning/packer.cc
    planning/plan_library.cc planning/planner.cc planning/player.cc planning/schedule.cc planning/step_recorder.cc
    trace/replay.cc trace/trace_reader.cc trace/trace_recorder.cc
    atomic_file.cc context.cc dims.cc dtype.cc executor.cc memory.cc modes.cc op_ledger.cc
    spec.cc stats.cc tensor.cc transfer.cc
  USES device
  LIBRARIES absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::function_ref nlohmann_json::nlohmann_json)
